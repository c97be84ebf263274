"""Names for autograd's nodes, which tie a backward call to the forward call that caused it."""

from shapelog._torch import internals

# The backward pass that made it or -1, and its sequence number. Each thread numbers its own nodes,
# and a GPU's backward pass has its own thread, so a number alone is ambiguous.
NodeName = tuple[int, int]


def latest_node(later: int = 0) -> NodeName:
    """This thread's newest. Autograd makes a call's node before any mode sees the call."""
    return internals.graph_task_id(), internals.latest_autograd_node() + later


class BackwardPasses:
    """Knows which backward passes are running a checkpointed forward pass again."""

    def __init__(self) -> None:
        self.recomputing: set[int] = set()

    def note_forward_call(self) -> None:
        task = internals.graph_task_id()
        if task == -1:
            self.recomputing.clear()  # of a backward pass that raised
        elif task not in self.recomputing:
            self.recomputing.add(task)
            internals.after_backward_pass(lambda: self.recomputing.discard(task))

    def running_node(self) -> NodeName:
        """A nested pass runs the nodes that the pass around it made."""
        around = -1
        if self.recomputing:
            task = internals.graph_task_id()
            around = max((outer for outer in tuple(self.recomputing) if outer < task), default=-1)
        return around, internals.running_autograd_node()
