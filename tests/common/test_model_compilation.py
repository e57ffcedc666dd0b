"""The self-check of compiled network modules. `compile_function` is replaced, so no compiler is needed."""

import pytest
import torch

from splatlabel.common.models import compilation

INPUT = torch.linspace(-1, 1, 12).view(3, 4)


def create_compiled_network(monkeypatch, transform_output):
    """Return a network whose compiled layers apply `transform_output`, and its eager output for `INPUT`."""
    network = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 4)).requires_grad_(False)
    expected = network(INPUT)
    monkeypatch.setattr(
        compilation, "compile_function", lambda forward, **_: lambda values: transform_output(forward(values))
    )
    compilation.compile_modules(network, stage="depth")
    return network, expected


def test_uses_the_compiled_modules_after_a_passed_self_check(monkeypatch, caplog):
    network, expected = create_compiled_network(monkeypatch, lambda output: output * 1.001)
    assert network(INPUT).equal(expected)
    assert 0 < (network(INPUT) - expected).abs().max() < 0.01
    assert not caplog.text


def raise_compiler_error(_output):
    raise RuntimeError("Failed to find C compiler\nDetails")


@pytest.mark.parametrize(
    ("transform_output", "cause"),
    [
        (lambda output: output * 1.1, "MismatchError"),
        (lambda output: output * torch.nan, "MismatchError"),
        (raise_compiler_error, "RuntimeError: Failed to find C compiler)"),
    ],
)
def test_stays_eager_and_warns_once_after_a_failed_self_check(monkeypatch, caplog, transform_output, cause):
    network, expected = create_compiled_network(monkeypatch, transform_output)
    assert network(INPUT).equal(expected)
    assert network(INPUT).equal(expected)
    (message,) = caplog.messages
    assert message.startswith(f"depth: the compiled path failed its self-check ({cause}")
