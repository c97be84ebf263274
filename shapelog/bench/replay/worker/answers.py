"""A folder of answers to a `kernelbench` export, each a file that defines `ModelNew`."""

from typing import Any

from torch import Tensor

from shapelog._torch.error_wordings import lacks_kernel
from shapelog._util.errors import first_line
from shapelog._util.trees import leaves
from shapelog.bench.correctness import results
from shapelog.bench.replay.outcomes import Refused
from shapelog.bench.replay.worker.kernels import Implementation, Kernel, user_function
from shapelog.core.ops.regions import is_backward
from shapelog.core.signature import Signature, tensors_in
from shapelog.rebuild.bound import Call


class Answers(Implementation):
    """As in the problem, floats are the arguments, and integers are the model's buffers."""

    def choose(self, signature: Signature, problem: str) -> None:
        self._signature = signature
        self._file = next((f for f in self.target if f"_{f.stem}".endswith(f"_{problem}")), None)

    def obstacle(self) -> str | None:
        if self._file is None or is_backward(self._signature):
            return "the folder has no answer for it"
        if len(results.needed_outputs(self._signature)) > 1:
            return "its problem asks for only the first of its results"
        return None

    def refusal(self, error: Exception) -> str | None:
        """A problem may call an op that only a GPU has."""
        return f"not on this device: {first_line(error, 120)}" if lacks_kernel(error) else None

    def _bind(self, call: Call, device: str) -> Kernel:
        if obstacle := self.obstacle():
            raise Refused(obstacle)
        model = user_function(f"{self._file}:ModelNew")().to(device)
        given = zip(leaves(Tensor, call.arguments), self._signature.input_tensors, strict=True)
        tensors = [tensor for tensor, spec in given if spec.same_as is None]
        integers = [tensor for tensor in tensors if not tensor.is_floating_point()]
        buffers = [name for name, own in model.named_buffers() if not own.is_floating_point()]
        for name, tensor in zip(buffers, integers, strict=False):
            owner, _, attribute = name.rpartition(".")
            setattr(model.get_submodule(owner), attribute, tensor)
        floats = [tensor for tensor in tensors if tensor.is_floating_point()]
        outputs = self._signature.outputs
        place = next(place for place, output in enumerate(outputs) if any(tensors_in(output)))

        def run() -> Any:
            result = model(*floats)
            result = [result] if isinstance(outputs[place], tuple) else result
            return (*[None] * place, result) if len(outputs) > 1 else result

        return Kernel(run)
