"""The modules within torch: tracing, compiling, autograd, and what a model does to its parts."""

import gc
import sys
import threading

import pytest
import torch
from conftest import needs_gpu
from support import FIXTURES, TOP_K, build, example, weights
from torch._dynamo.testing import CompileCounterWithBackend
from torch.fx.experimental.proxy_tensor import make_fx

import nibble_moe
from nibble_moe._options import settle


@pytest.fixture(autouse=True)
def _forget_compiled_code():
    torch.compiler.reset()


def scaled(factor, device="cpu"):
    tensors = weights(device)
    return build(tensors | {"down.global_scale": factor * tensors["down.global_scale"]})


class Residual(torch.nn.Module):
    def __init__(self, experts):
        super().__init__()
        self.experts = experts

    def forward(self, x, logits):
        return x + self.experts(x, logits=logits)


def test_the_operator_passes_opcheck(device):
    x, route, logits, _ = example(device)
    ids, chosen = route.values()
    layer, new = build(weights(device)), torch.zeros_like
    block = nibble_moe.load(FIXTURES / "modelopt_nvfp4_qwen3", device=device, max_tokens=16)
    slots = x.new_zeros(len(x), TOP_K, x.shape[1])
    for module, *arguments in [
        (layer, ids.long(), chosen, None, None, new(x), None, None, None, "linear", False),
        (layer, None, None, logits, None, slots, new(ids), new(chosen), None, "linear", True),
        (block, None, None, None, None, new(x), None, None, new(logits), "linear", False),
    ]:
        torch.library.opcheck(torch.ops.nibble_moe.run.default, (module._handle, x, *arguments, []))


@pytest.mark.parametrize("dynamic", [None, False])
def test_one_compilation_serves_every_layer(device, dynamic):
    x, _, logits, _ = example(device)
    counter = CompileCounterWithBackend("aot_eager")
    for factor in range(1, 11):
        model = Residual(scaled(factor, device))
        compiled = torch.compile(model, backend=counter, fullgraph=True, dynamic=dynamic)
        assert torch.equal(compiled(x, logits), model(x, logits))
    assert counter.frame_count == 1


def test_inductor_takes_several_layers_and_any_number_of_tokens(device):
    x, route, logits, _ = example(device)
    first, second = scaled(1, device), scaled(2, device)

    def model(x, logits, ids, chosen, out):
        y = first(x[None], logits=logits[None])[0]
        return second(y, topk_ids=ids, topk_weights=chosen, out=out)

    counter = CompileCounterWithBackend("inductor")
    compiled = torch.compile(model, backend=counter, fullgraph=True, dynamic=True)
    for tokens in (13, 5, 9):
        given = x, logits, route["topk_ids"].long(), route["topk_weights"]
        inputs = [tensor[:tokens].clone() for tensor in given]
        out = torch.zeros_like(inputs[0])
        compiled(*inputs, out)
        assert out.any() and torch.equal(out, model(*inputs, None))
    assert counter.frame_count == 1


@needs_gpu
def test_inductors_own_graphs_tell_layers_apart():
    x, _, logits, _ = example("cuda")
    models = [Residual(scaled(factor, "cuda")) for factor in (1, 2)]
    expected = [model(x, logits) for model in models]
    torch._dynamo.utils.counters.clear()
    compiled = [torch.compile(it, fullgraph=True, mode="reduce-overhead") for it in models]
    with torch.no_grad():
        for _ in range(4):
            for model, y in zip(compiled, expected):
                torch.compiler.cudagraph_mark_step_begin()
                assert torch.equal(model(x, logits), y)
    assert not torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]


@needs_gpu
def test_a_graph_captures_a_compiled_call():
    x, _, logits, _ = example("cuda")
    model = Residual(build(weights("cuda")))
    compiled, static_x = torch.compile(model, fullgraph=True), torch.zeros_like(x)
    compiled(static_x, logits)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = compiled(static_x, logits)
    static_x.copy_(x)
    graph.replay()
    assert torch.equal(y, model(x, logits))


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize("trace", [lambda f, inputs: make_fx(f)(*inputs), torch.jit.trace])
def test_a_tracer_of_real_tensors_sees_the_call(trace):
    x, _, logits, _ = example()
    layer = build(weights())
    traced = trace(lambda x, logits: layer(x, logits=logits), (torch.zeros_like(x), logits))
    assert torch.equal(traced(x, logits), layer(x, logits=logits))


def test_a_trace_that_outlives_its_layer_fails():
    x, _, logits, _ = example()
    model = Residual(build(weights()))
    traced = make_fx(model)(x, logits)
    del model.experts
    gc.collect()
    with pytest.raises(RuntimeError, match="no longer exists"):
        traced(x, logits)


@pytest.mark.parametrize("compiled", [False, True])
def test_a_backward_pass_fails_rather_than_leave_the_experts_out(compiled):
    x, _, logits, _ = example()
    model = Residual(build(weights()))
    expected = model(x, logits)
    run = torch.compile(model, backend="aot_eager", fullgraph=True) if compiled else model
    y = run(x.requires_grad_(), logits)
    assert torch.equal(y, expected)
    with pytest.raises(RuntimeError, match="no gradient flows"):
        y.sum().backward()


def test_torch_sees_that_out_was_written():
    x, _, logits, _ = example()
    out = torch.zeros_like(x)
    product = (torch.ones_like(x, requires_grad=True) * out).sum()
    build(weights())(x, logits=logits, out=out)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        product.backward()


def test_torchs_modes_do_not_stick_to_a_layer():
    x, _, logits, _ = example()
    tensors = weights()
    with torch.inference_mode(), torch.device("meta"):
        layer = build(tensors)
        y = layer(x, logits=logits, out=torch.empty_like(x))
    again = layer(x, logits=logits)
    assert torch.equal(again, y) and not again.is_inference()


@pytest.mark.parametrize("name", ["x", "logits", "out"])
@pytest.mark.parametrize("compiled", [False, True])
def test_a_tensor_on_meta_does_not_skip_the_operator(name, compiled):
    x, _, logits, _ = example()
    given = {"x": x.requires_grad_(), "logits": logits, "out": torch.zeros_like(x)}
    layer = build(weights())
    run = torch.compile(layer, backend="aot_eager") if compiled else layer
    with pytest.raises((ValueError, RuntimeError), match=f"`{name}` is on meta"):
        run(**given | {name: given[name].to("meta")})


def test_a_model_keeps_its_layers_type(device):
    model = Residual(build(weights(device)))
    assert model.to(device, torch.bfloat16).eval() is model
    for move in (model.half, lambda: model.to("meta")):
        with pytest.raises(RuntimeError, match=r"compiled for torch\.bfloat16 on"):
            move()


def test_other_threads_run_while_a_module_is_built():
    # The native call alone, since torch's own calls around it also release the GIL.
    source = nibble_moe.Checkpoint(FIXTURES / "mxfp4_gpt_oss").block()._native
    options = settle({}, torch.device("cpu"))
    source.build(options)
    started, seen, interval = threading.Event(), [], sys.getswitchinterval()
    sys.setswitchinterval(1000)
    try:
        threading.Thread(target=lambda: seen.append(started.wait())).start()
        started.set()
        assert any(source.build(options) and seen for _ in range(1000))
    finally:
        sys.setswitchinterval(interval)
