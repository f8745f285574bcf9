import pytest
import torch

from monge_dist.core.soap import Soap


@pytest.mark.parametrize("shape", [(), (5,), (4, 6), (1, 4), (3, 12), (4, 3, 2, 2)])
def test_soap_takes_the_steps_of_pytorch_optimizers(shape):
    """From one state, since the first gradient's low rank leaves part of its bases to rounding."""
    reference = pytest.importorskip("pytorch_optimizer").SOAP
    first, gradients = torch.randn(shape or (1,)), torch.randn(30, *(shape or (1,)))
    theirs, ours = first.clone(), first.clone().reshape(shape)
    other = reference([theirs], 0.01, (0.5, 0.9), weight_decay=0.1, precondition_frequency=4, max_precondition_dim=8)
    soap = Soap([ours], (0.5, 0.9), refresh_every=4, longest_axis=8, weight_decay=0.1)
    soap.param_groups[0]["lr"] = 0.01
    for number, gradient in enumerate(gradients):
        if number == 12 and len(shape) > 1:
            soap.load_state_dict(other.state_dict())
            ours.copy_(theirs)
        theirs.grad, ours.grad = gradient, gradient.reshape(shape)
        other.step()
        soap.step()
    assert (theirs - first).norm() > 0.005
    torch.testing.assert_close(ours, theirs.reshape(shape), atol=1e-4, rtol=0)
