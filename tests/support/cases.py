"""Conformance checks that do no work twice."""

from unittest.mock import patch

from vitops.testing._case import Case


def check_on_one_forward_pass(case, backend, dtype, device):
    """Judge the gradients, and then the outputs of the pass that led to them. It is for slow backends."""
    call, outputs = Case._call, []

    def recorded(self, arguments):
        outputs.append(call(self, arguments))
        given = {x.untyped_storage().data_ptr() for x in arguments if hasattr(x, "untyped_storage")}
        assert not any(x.numel() and x.untyped_storage().data_ptr() in given for x in outputs[-1].values())
        return outputs[-1]

    with patch.object(Case, "_call", recorded):
        case.check(backend, dtype, device, backward=True)
    with patch.object(Case, "_call", lambda self, arguments: outputs.pop(0)):
        case.check(backend, dtype, device)
