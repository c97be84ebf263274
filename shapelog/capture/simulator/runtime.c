/* A stand-in for the CUDA runtime. Loaded before torch, its symbols win over libcudart's.
 * It describes one card and hands out pages that nobody touches. It can run nothing,
 * but launches can be allowed to succeed, so that torch's own code plans a call's results.
 * The card's CARD_* facts are defined on the compiler's command line. */
#include <dlfcn.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#include <driver_types.h>

#include "launches.h"

#define CARD_BYTES ((size_t)CARD_GIB << 30)
#define BUS_BITS 5120
#define IS_DATA_CENTER (CARD_SM == 80 || CARD_SM == 90 || CARD_SM == 100)
#define THREADS_PER_PROCESSOR (IS_DATA_CENTER ? 2048 : 1536)
#define SHARED_KIB (CARD_SM == 80 ? 164 : IS_DATA_CENTER ? 228 : 100)

static __thread int current_device;

ANSWERS(cudaGetDeviceCount, int, CARD_COUNT)
ANSWERS(cudaGetDevice, int, current_device)
ANSWERS(cudaDriverGetVersion, int, 13000)
SUCCEEDS(cudaDeviceSynchronize)

int cudaSetDevice(int device) {
  if (device < 0 || device >= CARD_COUNT) return cudaErrorInvalidDevice;
  current_device = device;
  return cudaSuccess;
}

int cudaGetDeviceProperties(struct cudaDeviceProp *card, int device) {
  memset(card, 0, sizeof *card);
  strcpy(card->name, CARD_NAME);
  card->major = CARD_SM / 10;
  card->minor = CARD_SM % 10;
  card->totalGlobalMem = CARD_BYTES;
  card->multiProcessorCount = CARD_PROCESSORS;
  card->maxThreadsPerMultiProcessor = THREADS_PER_PROCESSOR;
  card->maxBlocksPerMultiProcessor = IS_DATA_CENTER ? 32 : 24;
  memcpy(card->maxThreadsDim, (int[]){1024, 1024, 64}, sizeof card->maxThreadsDim);
  memcpy(card->maxGridSize, (int[]){2147483647, 65535, 65535}, sizeof card->maxGridSize);
  card->regsPerBlock = card->regsPerMultiprocessor = 65536;
  card->sharedMemPerBlock = 48 << 10;
  card->sharedMemPerBlockOptin = (SHARED_KIB - 1) << 10;
  card->sharedMemPerMultiprocessor = SHARED_KIB << 10;
  card->l2CacheSize = CARD_L2_MIB << 20;
  card->maxThreadsPerBlock = 1024;
  card->memoryBusWidth = BUS_BITS;
  card->warpSize = 32;
  return cudaSuccess;
}

int cudaGetDeviceProperties_v2(struct cudaDeviceProp *card, int device) { /* CUDA 12's name */
  return cudaGetDeviceProperties(card, device);
}

int cudaDeviceGetAttribute(int *value, enum cudaDeviceAttr attribute, int device) {
  struct cudaDeviceProp card;
  cudaGetDeviceProperties(&card, device);
  switch (attribute) {
    case cudaDevAttrComputeCapabilityMajor: *value = card.major; break;
    case cudaDevAttrComputeCapabilityMinor: *value = card.minor; break;
    case cudaDevAttrMultiProcessorCount: *value = card.multiProcessorCount; break;
    case cudaDevAttrMaxThreadsPerMultiProcessor: *value = card.maxThreadsPerMultiProcessor; break;
    case cudaDevAttrMaxThreadsPerBlock: *value = card.maxThreadsPerBlock; break;
    case cudaDevAttrMaxGridDimX: *value = card.maxGridSize[0]; break;
    case cudaDevAttrMaxGridDimY: *value = card.maxGridSize[1]; break;
    case cudaDevAttrMaxGridDimZ: *value = card.maxGridSize[2]; break;
    case cudaDevAttrMaxSharedMemoryPerBlock: *value = card.sharedMemPerBlock; break;
    case cudaDevAttrMaxSharedMemoryPerBlockOptin: *value = card.sharedMemPerBlockOptin; break;
    case cudaDevAttrMaxSharedMemoryPerMultiprocessor: *value = card.sharedMemPerMultiprocessor; break;
    case cudaDevAttrL2CacheSize: *value = card.l2CacheSize; break;
    case cudaDevAttrWarpSize: *value = card.warpSize; break;
    /* Libraries choose between algorithms by the bandwidth that these two give. */
    case cudaDevAttrGlobalMemoryBusWidth: *value = BUS_BITS; break;
    case cudaDevAttrMemoryClockRate: *value = CARD_GB_PER_SECOND * 1e6 / (2 * BUS_BITS / 8); break;
    default: return cudaErrorNotSupported;
  }
  return cudaSuccess;
}

int cuDevicePrimaryCtxGetState(int device, unsigned *flags, int *active) {
  *flags = 0;
  *active = 1;
  return cudaSuccess;
}

/* Memory. Each block follows a page that holds its size, and the total that it counts towards. */

#define HEADER_BYTES 4096
#define UNTOUCHED (MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE)
struct header { size_t bytes, *total; };
static size_t allocated[CARD_COUNT], pinned;

static int allocate(void **block, size_t bytes, size_t *total) {
  struct header *header = mmap(0, HEADER_BYTES + bytes, PROT_READ | PROT_WRITE, UNTOUCHED, -1, 0);
  if (header == MAP_FAILED) return cudaErrorMemoryAllocation;
  *header = (struct header){bytes, total};
  __atomic_add_fetch(total, bytes, __ATOMIC_RELAXED);
  *block = (char *)header + HEADER_BYTES;
  return cudaSuccess;
}

/* On a full card, torch gives back the memory that it has cached, and asks again. A simulated card
 * never runs out, so it refuses only the first time. */
static __thread int was_refused;

static int refuses(size_t bytes) {
  if (was_refused || allocated[current_device] + bytes <= CARD_USABLE_BYTES) return 0;
  return was_refused = 1;
}

int cudaMalloc(void **block, size_t bytes) {
  if (refuses(bytes)) return cudaErrorMemoryAllocation;
  was_refused = 0;
  return allocate(block, bytes, &allocated[current_device]);
}

int cudaHostAlloc(void **block, size_t bytes) { return allocate(block, bytes, &pinned); }

int cudaFree(void *block) {
  if (!block) return cudaSuccess;
  struct header *header = (void *)((char *)block - HEADER_BYTES);
  __atomic_sub_fetch(header->total, header->bytes, __ATOMIC_RELAXED);
  munmap(header, HEADER_BYTES + header->bytes);
  return cudaSuccess;
}

int cudaFreeHost(void *block) { return cudaFree(block); }

/* Expandable segments reserve addresses, and then map pieces of memory to them. */

int cuMemAddressReserve(void **start, size_t bytes) {
  *start = mmap(0, bytes, PROT_READ | PROT_WRITE, UNTOUCHED, -1, 0);
  return *start == MAP_FAILED ? cudaErrorMemoryAllocation : cudaSuccess;
}

int cuMemCreate(struct header **piece, size_t bytes) {
  if (refuses(bytes)) return cudaErrorMemoryAllocation;
  *piece = malloc(sizeof **piece);
  **piece = (struct header){bytes, &allocated[current_device]};
  __atomic_add_fetch((*piece)->total, bytes, __ATOMIC_RELAXED);
  return cudaSuccess;
}

int cuMemRelease(struct header *piece) {
  __atomic_sub_fetch(piece->total, piece->bytes, __ATOMIC_RELAXED);
  free(piece);
  return cudaSuccess;
}

SUCCEEDS(cuMemMap)
int cuMemSetAccess(void) { return was_refused = 0; } /* once all of a block's pieces are mapped */
int cuMemUnmap(void *start, size_t bytes) { return madvise(start, bytes, MADV_DONTNEED); }
int cuMemAddressFree(void *start, size_t bytes) { return munmap(start, bytes); }
int cuDeviceGet(int *handle, int device) { *handle = device; return cudaSuccess; }
ANSWERS(cuDeviceGetAttribute, int, 0) /* torch asks only for ways to share memory */

int cudaMemGetInfo(size_t *available, size_t *total) {
  size_t used = allocated[current_device];
  *available = used < CARD_BYTES ? CARD_BYTES - used : 0;
  *total = CARD_BYTES;
  return cudaSuccess;
}

int cudaMemcpyAsync(void *target, const void *source, size_t bytes, enum cudaMemcpyKind kind) {
  if (launch_mode() != PLANNING) memmove(target, source, bytes);
  else if (kind == cudaMemcpyDeviceToHost) return unanswerable(cudaErrorNotSupported);
  return cudaSuccess;
}

int cudaMemcpy(void *target, const void *source, size_t bytes, enum cudaMemcpyKind kind) {
  return cudaMemcpyAsync(target, source, bytes, kind);
}

int cudaPointerGetAttributes(struct cudaPointerAttributes *attributes) {
  memset(attributes, 0, sizeof *attributes);
  return cudaSuccess;
}

/* Streams and events: distinct handles, whose work is always finished. */

ANSWERS(cudaStreamCreateWithPriority, void *, malloc(1))
ANSWERS(cudaEventCreateWithFlags, void *, malloc(1))
ANSWERS(cudaEventElapsedTime, float, NAN) /* nothing ran, so no time is true */
ANSWERS(cudaEventElapsedTime_v2, float, NAN)
SUCCEEDS(cudaStreamSynchronize)
SUCCEEDS(cudaStreamQuery)
SUCCEEDS(cudaStreamWaitEvent)
SUCCEEDS(cudaEventRecord)
SUCCEEDS(cudaEventRecordWithFlags)
SUCCEEDS(cudaEventQuery)
SUCCEEDS(cudaEventSynchronize)
SUCCEEDS(cudaEventDestroy)

int cudaDeviceGetStreamPriorityRange(int *least, int *greatest) {
  *least = 0;
  *greatest = -3;
  return cudaSuccess;
}

int cudaStreamIsCapturing(void *stream, int *status) {
  *status = cudaStreamCaptureStatusNone;
  return cudaSuccess;
}

int cudaStreamGetCaptureInfo(void *stream, int *status) { return cudaStreamIsCapturing(stream, status); }
int cudaStreamGetCaptureInfo_v2(void *stream, int *status) { return cudaStreamIsCapturing(stream, status); }

/* Launches. A kernel that escapes the dispatch mode must fail loudly, not leave its output unwritten. */

static __thread int last_error, thread_mode, unanswered;
static int process_mode;

void shapelog_set_thread_mode(int mode) { thread_mode = mode, unanswered = 0; }
int shapelog_left_unanswered(void) { return unanswered; }
int unanswerable(int error) { return unanswered = error; }
void shapelog_set_process_mode(int mode) { process_mode = mode; }
int launch_mode(void) { return thread_mode ? thread_mode : process_mode; }

#define RUNTIME_LAUNCH(name) \
  int name(void) { return launch_mode() ? cudaSuccess : (last_error = cudaErrorNotSupported); }
RUNTIME_LAUNCH(cudaLaunchKernel)
RUNTIME_LAUNCH(cudaLaunchKernelExC)
RUNTIME_LAUNCH(cudaLaunchCooperativeKernel)
RUNTIME_LAUNCH(__cudaLaunchKernel)
RUNTIME_LAUNCH(__cudaGetKernel)
RUNTIME_LAUNCH(cudaMemset)
RUNTIME_LAUNCH(cudaMemsetAsync)
RUNTIME_LAUNCH(cudaMemcpy2DAsync)
RUNTIME_LAUNCH(cudaMemcpyPeerAsync)
SUCCEEDS(__cudaPushCallConfiguration)
SUCCEEDS(__cudaPopCallConfiguration)
SUCCEEDS(cudaFuncSetAttribute)
ANSWERS(cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags, int, 2)
ANSWERS(cudaOccupancyMaxActiveBlocksPerMultiprocessor, int, 2)
ANSWERS(cudaDeviceCanAccessPeer, int, 0)

int cudaFuncGetAttributes(struct cudaFuncAttributes *kernel) {
  kernel->sharedSizeBytes = kernel->constSizeBytes = kernel->localSizeBytes = 0;
  kernel->maxThreadsPerBlock = 1024;
  kernel->numRegs = 32;
  kernel->ptxVersion = kernel->binaryVersion = CARD_SM;
  kernel->maxDynamicSharedSizeBytes = 48 << 10;
  return cudaSuccess;
}

/* The driver's part, for kernels that torch compiles on first use, and for CUTLASS. */

ANSWERS(cuCtxGetCurrent, void *, &process_mode)
ANSWERS(cuModuleLoadData, void *, &process_mode)
ANSWERS(cuModuleGetFunction, void *, &process_mode)
ANSWERS(cuDriverGetVersion, int, 13000)
SUCCEEDS(cuTensorMapEncodeTiled)
LAUNCHES(cuLaunchKernel)

int cuGetErrorString(int error, const char **text) {
  *text = "a simulated GPU runs no kernels";
  return cudaSuccess;
}

static int unsupported(void) { return unanswerable(cudaErrorNotSupported); }

/* torch looks up all of the driver's functions that it knows, before it calls any. */
int cudaGetDriverEntryPointByVersion(const char *name, void **function, unsigned version,
                                     unsigned long long flags, int *status) {
  void *own = dlsym(dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD), name);
  *function = own ? own : (void *)unsupported;
  if (status) *status = 0;
  return cudaSuccess;
}

int cudaPeekAtLastError(void) { return last_error; }

int cudaGetLastError(void) {
  int error = last_error;
  last_error = cudaSuccess;
  return error;
}
