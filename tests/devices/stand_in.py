"""A second torch device for machines that have only a CPU.

Its tensors have storages of their own device, and autograd gives it a thread of its own, as it
does a GPU. Each operation is computed by the CPU's kernel, after the checks that CUDA would make:
tensors of two devices do not mix, and a CPU's generator does not serve it. It has no streams, no
pinned memory and no arithmetic of its own, so it finds misplaced tensors and not much else.

A process can register such a device once, and cannot take it back.
"""

import traceback
from contextlib import contextmanager
from unittest import mock

import torch
from torch.utils import backend_registration
from torch.utils._pytree import tree_leaves, tree_map

NAME = "second"
_CPU_KERNELS = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)

# These only point a tensor at memory, so the CPU's kernels work on our tensors as they are.
_VIEWS = {"as_strided", "view", "_reshape_alias", "unfold", "view_as_real", "view_as_complex"}
_VIEWS |= {"set_", "is_set_to"}
# CUDA takes these operations' indices from the CPU, and these others' lengths or source.
_INDEXING = {"index", "_unsafe_index", "index_put", "index_put_", "_index_put_impl_"}
_INDEXING |= {"_unsafe_index_put"}
_MIXING = {"copy_", "_pack_padded_sequence", "_ctc_loss", "tensor_split"}
# These have no kernel for the CPU alone, but need one for any other device.
_ALSO_NEEDED = {"convolution", "convolution_backward", "copy_"}

_float64_uses = None  # a list while the device has no float64
_libraries = []  # kernels last as long as their library does


class _Backend(backend_registration._DummyBackendModule):
    """What torch asks of `torch.cuda`. Random numbers come from the CPU's generator."""

    def get_amp_supported_dtype(self):
        return [torch.float16, torch.bfloat16]

    def get_rng_state(self, device=None):
        return torch.get_rng_state()

    def set_rng_state(self, state, device=None):
        torch.set_rng_state(state)

    def synchronize(self, device=None):
        pass


def _is_ours(value):
    return isinstance(value, torch.Tensor) and value.device.type == NAME


def _layout(tensor):
    return tensor.storage_offset(), tensor.shape, tensor.stride()


def _point_at(tensor, cpu_tensor):
    """Make a tensor of the device view the memory of one on the CPU."""
    memory = cpu_tensor.untyped_storage()
    storage = torch._C._construct_storage_from_data_pointer(
        memory.data_ptr(), torch.device(NAME, 0), memory.nbytes()
    )
    storage.on_cpu = memory  # which also keeps it alive
    set_storage = torch.ops.aten.set_.source_Storage_storage_offset
    set_storage.redispatch(_CPU_KERNELS, tensor, storage, *_layout(cpu_tensor))
    return tensor


def _cpu_view(tensor):
    view = torch.empty(0, dtype=tensor.dtype, device="cpu")
    memory = getattr(tensor.untyped_storage(), "on_cpu", None)
    return view.resize_(tensor.shape) if memory is None else view.set_(memory, *_layout(tensor))


def _check_devices(name, args, kwargs):
    """Refuse what CUDA refuses. It lets a lone number come from the CPU, unless it is written."""
    arguments = tree_leaves((args, kwargs))
    if any(isinstance(argument, torch.Generator) for argument in arguments):
        raise RuntimeError(f"Expected a '{NAME}' device type for generator but found 'cpu'")
    if name in _MIXING:
        return
    operands = (args[0], *args[2:3]) if name in _INDEXING else arguments
    for tensor in operands:
        if isinstance(tensor, torch.Tensor) and not _is_ours(tensor):
            is_written = name.endswith("_") and tensor is args[0]
            if tensor.ndim or is_written:
                raise RuntimeError(
                    f"Expected all tensors to be on the same device, but {name} got {NAME} and cpu"
                )


def _note_float64(name, tensors):
    """Note the use and go on, as an error might be caught, or abort autograd's thread."""
    if _float64_uses is not None and any(t.dtype == torch.float64 for t in tensors):
        callers = [frame for frame in traceback.extract_stack() if "/torch/" not in frame.filename]
        caller = next((f for f in reversed(callers) if f.filename != __file__), None)
        _float64_uses.append(f"{name} at {caller.filename}:{caller.lineno}" if caller else name)


def _compute(operation, name, args, kwargs):
    """Run an operation on CPU views of its arguments, and put its results on the device."""
    viewed = {}  # each argument and its view's first layout, by the id of the view

    def to_cpu(value):
        if isinstance(value, torch.device) and value.type == NAME:
            return torch.device("cpu")
        if not _is_ours(value):
            return value
        view = _cpu_view(value)
        viewed[id(view)] = value, view, (view.data_ptr(), _layout(view))
        return view

    def to_device(value):
        if id(value) in viewed:  # an operation in place returns its argument
            return viewed[id(value)][0]
        if not isinstance(value, torch.Tensor) or name == "copy_":
            return value
        _note_float64(name, [value])
        return _point_at(torch._C._acc.create_empty_tensor((0,), value.dtype), value)

    cpu_args, cpu_kwargs = tree_map(to_cpu, (args, kwargs))
    result = operation(*cpu_args, **cpu_kwargs)
    for tensor, view, before in viewed.values():
        if (view.data_ptr(), _layout(view)) != before:  # it was resized
            _point_at(tensor, view)
    return tree_map(to_device, result)


def _kernel(overload, name):
    takes_tensor = [str(argument.type) == "Tensor" for argument in overload._schema.arguments]

    def view(*args, **kwargs):
        return overload.redispatch(_CPU_KERNELS, *args, **kwargs)

    def compute(*args, **kwargs):
        _check_devices(name, args, kwargs)
        if name == "copy_":  # MPS cannot convert on the way either
            _note_float64(name, [tensor for tensor in args[:2] if torch.is_tensor(tensor)])
        # In `x + 1`, the 1 arrives as a plain number, for which torch must pick the overload anew.
        pairs = zip(args, takes_tensor, strict=False)
        has_number = any(wanted and isinstance(arg, int | float) for arg, wanted in pairs)
        operation = overload.overloadpacket if has_number else overload
        with torch._C.DisableTorchFunction(), torch._C._AutoDispatchBelowADInplaceOrView():
            return _compute(operation, name, args, kwargs)

    return view if name in _VIEWS else compute


def _needs_kernel(full_name, name):
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    if name == "_fused_sdp_choice" or has_kernel(full_name, "CompositeImplicitAutograd"):
        return False
    return name in _ALSO_NEEDED or has_kernel(full_name, "CPU")


def register():
    """Add the device to this process, and return its name."""
    backend_registration._setup_privateuseone_for_python_backend(NAME, _Backend())
    _libraries.append(library := torch.library.Library("aten", "IMPL"))
    for full_name in torch._C._dispatch_get_all_op_names():
        namespace, _, operation = full_name.partition("::")
        name, _, variant = operation.partition(".")
        if namespace == "aten" and _needs_kernel(full_name, name):
            overload = getattr(getattr(torch.ops.aten, name), variant or "default")
            library.impl(overload, _kernel(overload, name), "PrivateUse1")
    return NAME


@contextmanager
def without_float64():
    """Declare that the device lacks float64, as Apple's MPS does, and yield any uses of it."""
    with (
        mock.patch("torchhooks.utils.rows.WITHOUT_FLOAT64", (NAME,)),
        mock.patch(f"{__name__}._float64_uses", []) as uses,
    ):
        yield uses
