/* What becomes of a launch. The values are those of `host_code.py`. */
enum { REFUSED, PLANNING, HOLLOW };

int launch_mode(void);

/* Notes that torch has asked for something that only a real GPU knows, and gives `error` back. */
int unanswerable(int error);

/* In every one of NVIDIA's libraries, 0 is success. */
#define SUCCEEDS(name) int name(void) { return 0; }
#define ANSWERS(name, type, value) int name(type *answer) { *answer = (value); return 0; }
#define LAUNCHES(name) int name(void) { return launch_mode() == REFUSED; }
