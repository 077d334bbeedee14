"""`load_model` of the user's own files: weights with an architecture, and whole models."""

import argparse
import copy
import os
import pickle
import subprocess
import sys
import textwrap

import pytest
import safetensors.torch
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close as same

import torchhooks as th

SOURCE = """
from torch import nn
from parts import activation

class Net(nn.Module):
    def __init__(self, width, scale=1.0):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(4, width), nn.BatchNorm1d(width), activation())
        self.head, self.scale = nn.Linear(width, 3), scale

    def forward(self, x):
        return self.head(self.body(x)) * self.scale

if __name__ == "__main__":
    import sys, torch
    torch.manual_seed(0)
    model = Net(6)
    torch.save(model, sys.argv[1])
    torch.save(model.eval()(torch.ones(2, 4)), sys.argv[2])
"""


class Net(nn.Module):
    def __init__(self, width=6, slope=0.1):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(4, width), nn.BatchNorm1d(width), nn.LeakyReLU(slope))
        self.head = nn.Linear(width, 3)

    def forward(self, x):
        return self.head(self.body(x))


@pytest.fixture
def net():
    model = Net()
    model(torch.randn(8, 4))  # so that the running statistics are its own
    return model.eval()


@pytest.fixture
def saved(tmp_path):
    def save(content, name="net.pt", **options):
        torch.save(content, tmp_path / name, **options)
        return tmp_path / name

    return save


def project(folder, activation="Tanh"):
    folder.mkdir(exist_ok=True)
    (folder / "model.py").write_text(SOURCE)
    (folder / "parts.py").write_text(f"from torch.nn import {activation} as activation")
    return folder / "model.py"


def prefixed(state, prefix):
    return {prefix + key: value for key, value in state.items()}


def check_loads(path, net, **options):
    model = th.load_model(path, architecture=Net, **options)
    same(model.state_dict(), net.state_dict(), rtol=0, atol=0)
    assert not any(module.training for module in model.modules())


@pytest.mark.parametrize(
    "wrap",
    [
        lambda net: net.state_dict(),
        lambda net: nn.DataParallel(net).state_dict(),
        lambda net: prefixed(net.state_dict(), "_orig_mod.module."),
        lambda net: {k.replace("body.", "body.module."): v for k, v in net.state_dict().items()},
        lambda net: {"epoch": 3, "loss": torch.tensor(0.2), "model_state": net.state_dict()},
        lambda net: {"run": {"weights": prefixed(net.state_dict(), "net.")}},
        lambda net: [net.state_dict(), {"step": torch.tensor(1)}],
        lambda net: {"last": net.state_dict(), "best": copy.deepcopy(net).state_dict()},
    ],
)
def test_weights_are_found_wherever_a_checkpoint_keeps_them(net, saved, wrap):
    check_loads(saved(wrap(net)), net)


segments = st.lists(st.sampled_from(["module", "_orig_mod", "model", "net", "body"]), max_size=3)


@given(prefix=segments, entry=segments)
def test_any_prefix_in_any_entry_is_found(tmp_path_factory, prefix, entry):
    net, path = Net(), tmp_path_factory.getbasetemp() / "prefixed.pt"
    content = prefixed(net.state_dict(), "".join(f"{segment}." for segment in prefix))
    for key in entry:
        content = {key: content, "epoch": 1}
    torch.save(content, path)
    check_loads(path, net)


def test_formats_go_by_content_and_not_by_name(net, saved, tmp_path):
    safetensors.torch.save_file(net.state_dict(), tmp_path / "wéights.safetensors")
    check_loads(tmp_path / "wéights.safetensors", net)
    check_loads((tmp_path / "wéights.safetensors").rename(tmp_path / "weights"), net)
    check_loads(saved(net.state_dict(), "é.pth", _use_new_zipfile_serialization=False), net)
    check_loads(saved(net.state_dict(), "ü.safetensors"), net)


def test_the_model_does_not_depend_on_its_file_afterwards(net, saved):
    path = saved(net.state_dict())
    model = th.load_model(path, architecture=Net)
    saved(Net().state_dict())
    same(model.state_dict(), net.state_dict())


def test_weights_from_a_gpu_load_on_the_cpu(net, saved, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(torch.serialization, "location_tag", lambda storage: "cuda:7")
        path = saved(net.state_dict())
    with pytest.raises(RuntimeError, match="CUDA"):
        torch.load(path)
    check_loads(path, net)


def test_an_optimizers_state_and_old_batch_norms_are_no_obstacle(net, saved):
    optimizer = torch.optim.Adam(net.parameters(), 0)
    net(torch.ones(2, 4)).sum().backward()
    optimizer.step()
    check_loads(saved({"model": net.state_dict(), "opt": optimizer.state_dict()}), net)
    old = {key: value for key, value in net.state_dict().items() if "tracked" not in key}
    same(th.load_model(saved(old), architecture=Net).body[1].running_var, net.body[1].running_var)


def test_precision_is_never_lost(net, saved):
    model = th.load_model(saved(net.double().state_dict()), architecture=Net)
    same(model.head.weight, net.head.weight, rtol=0, atol=0)
    path = saved(net.half().state_dict())
    same(th.load_model(path, architecture=Net).head.weight, net.head.weight.float())
    assert th.load_model(path, architecture=Net, dtype="float16").head.weight.dtype == torch.half


def test_tied_lazy_and_normalised_layers_load(saved, tmp_path):
    def tied():
        model = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3))
        model[1].weight = model[0].weight
        return model

    model = tied()
    safetensors.torch.save_model(model, tmp_path / "tied")
    same(th.load_model(tmp_path / "tied", architecture=tied).state_dict(), model.state_dict())
    untied = saved(nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3)).state_dict())
    with pytest.raises(th.ModelError, match=r"Tied in the model, but different.*'0.weight'"):
        th.load_model(untied, architecture=tied)
    lazy = th.load_model(saved(model[0].state_dict()), architecture=nn.LazyLinear, args=[3])
    same(lazy.weight, model[0].weight)
    old, x = nn.utils.weight_norm(nn.Linear(3, 2)), torch.randn(2, 3)
    new = nn.utils.parametrizations.weight_norm(nn.Linear(3, 2))
    same(th.load_model(saved(old.state_dict()), architecture=new)(x), old(x))
    old = nn.utils.spectral_norm(nn.Linear(3, 2)).eval()
    path = saved(nn.DataParallel(old).state_dict())
    same(th.load_model(path, architecture=nn.utils.spectral_norm(nn.Linear(3, 2)))(x), old(x))


def test_lightnings_checkpoint_needs_trust_and_gives_its_hyperparameters(tmp_path):
    import pytorch_lightning as pl

    class Lit(pl.LightningModule):
        def __init__(self, width=6, slope=0.1, options=None):
            super().__init__()
            self.save_hyperparameters()
            self.model = Net(width, slope)

        def training_step(self, x):
            return self.model(x).square().mean()

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

    lit, path = Lit(slope=0.5, options=argparse.Namespace(seed=1)), tmp_path / "last.ckpt"
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar"), False)
    trainer = pl.Trainer(accelerator="cpu", max_steps=1, enable_model_summary=False, **quiet)
    trainer.fit(lit, torch.utils.data.DataLoader(torch.randn(5, 4), 5))
    trainer.save_checkpoint(path)
    with pytest.raises(th.ModelError, match=r"argparse.Namespace.*set `trust`"):
        th.load_model(path, architecture=Net)
    with pytest.warns(th.TorchhooksWarning, match="trained with slope = 0.5"):
        check_loads(path, lit.model, trust=True)
    check_loads(path, lit.model, trust=True, args={"slope": 0.5})
    x = torch.randn(3, 4)
    same(th.load_model(path, architecture=Lit, trust=True).model(x), lit.model.eval()(x))


def test_several_sets_that_fit_are_never_chosen_between(net, saved):
    average = Net()
    path = saved({"model": net.state_dict(), "ema": average.state_dict()})
    with pytest.raises(th.ModelError, match=r"several sets.*'model', 'ema'.*`part`"):
        th.load_model(path, architecture=Net)
    check_loads(path, average, part="ema")
    both = prefixed(net.state_dict(), "student.") | prefixed(average.state_dict(), "teacher.")
    path = saved({"state_dict": both})
    with pytest.raises(th.ModelError, match=r"'state_dict.student', 'state_dict.teacher'"):
        th.load_model(path, architecture=Net)
    check_loads(path, average, part="state_dict.teacher")
    with pytest.raises(th.ArgumentError, match=r"no `part` 'ema'.*'state_dict.student'"):
        th.load_model(path, architecture=Net, part="ema")


def test_weights_beside_the_prefix_are_extra(net, saved):
    path = saved(prefixed(net.state_dict(), "net.") | {"loss.weight": torch.ones(3)})
    with pytest.raises(th.ModelError, match=r"Extra in the file: 'loss.weight'.*part = \"net\""):
        th.load_model(path, architecture=Net)
    check_loads(path, net, part="net")


def test_every_misfit_is_listed_and_nothing_is_loaded(net, saved):
    state = dict(net.state_dict(), **{"head.weight": torch.ones(5, 6), "tail": torch.ones(1)})
    del state["body.0.bias"]
    built = Net()
    before = {key: value.clone() for key, value in built.state_dict().items()}
    with pytest.raises(th.ModelError) as caught:
        th.load_model(saved(prefixed(state, "module.")), architecture=built)
    for words in ("Missing from the file: 'body.0.bias'.", "Extra in the file: 'module.tail'."):
        assert words in str(caught.value)
    assert "'head.weight' is 5x6 in the file and 3x6 in the model" in str(caught.value)
    same(built.state_dict(), before)
    assert built.training


def test_a_source_imports_its_own_neighbours_and_leaves_no_trace(tmp_path, net, saved):
    path, x, search_path = saved(net.state_dict()), torch.randn(3, 4), list(sys.path)
    torch.manual_seed(1)
    state = torch.get_rng_state()
    for folder, activation in [("a", "Tanh"), ("b", "Sigmoid"), ("b", "Softmin")]:
        source = project(tmp_path / folder, activation)
        args = {"width": 6, "scale": 2}
        model = th.load_model(path, source=source, architecture="Net", args=args)
        assert type(model.scale) is float
        same(model(x), 2 * net.head(getattr(nn, activation)()(net.body[:2](x))))
    assert sys.path == search_path
    assert torch.equal(torch.get_rng_state(), state)
    assert not list(tmp_path.rglob("__pycache__"))
    same(pickle.loads(pickle.dumps(model))(x), model(x))


def test_a_neighbour_does_not_displace_a_module_that_is_in_use(tmp_path, net, saved):
    source = project(tmp_path / "project")
    source.write_text(SOURCE.replace("from parts", "from hypothesis"))
    (source.parent / "parts.py").rename(source.parent / "hypothesis.py")
    ours = sys.modules["hypothesis"]
    model = th.load_model(saved(net.state_dict()), source=source, architecture="Net", args=[6])
    assert isinstance(model.body[2], nn.Tanh)
    assert sys.modules["hypothesis"] is ours


def test_a_source_in_a_package_may_import_relatively(tmp_path, net, saved):
    source = project(tmp_path / "lab")
    source.write_text(SOURCE.replace("from parts", "from .parts"))
    (source.parent / "__init__.py").touch()
    model = th.load_model(saved(net.state_dict()), source=source, architecture="Net", args=[6])
    assert type(model).__module__ == "lab.model"


@pytest.mark.parametrize(
    ("code", "options", "message"),
    [
        ("import sys; sys.path.clear(); sys.exit(2)", {}, "failed with SystemExit"),
        ("import no_such_package", {}, "No module named 'no_such_package'"),
        (SOURCE, {"architecture": "net"}, "There is no 'net'. `source` defines 'Net'"),
        (SOURCE, {"architecture": None}, "holds only weights.*`source` defines 'Net'"),
        (SOURCE, {"args": {}}, r"Could not build Net\(width, scale=1.0\).*'width'"),
        ("def Net(width): return [width]", {}, "gave a list"),
        ("Net = 3", {}, "must be a class"),
    ],
)
def test_a_source_that_does_not_work_is_explained(tmp_path, net, saved, code, options, message):
    source, search_path = project(tmp_path / "project"), list(sys.path)
    source.write_text(code)
    options = {"architecture": "Net", "args": [6]} | options
    options["args"] = options["args"] if options["architecture"] else None
    with pytest.raises(th.TorchhooksError, match=message):
        th.load_model(saved(net.state_dict()), source=source, **options)
    assert sys.path == search_path


def test_an_architecture_may_be_a_full_name_or_have_random_weights(saved):
    path = saved(nn.Linear(2, 1).state_dict())
    options = {"architecture": "torch.nn.Linear", "args": [2, 1]}
    same(th.load_model(path, **options).state_dict(), torch.load(path))
    one, other = (th.load_model(name, pretrained=False, **options) for name in (path, None))
    assert not torch.equal(one.weight, other.weight)
    with pytest.raises(th.ArgumentError, match="Give the weights' file"):
        th.load_model(**options)
    with pytest.raises(th.ArgumentError, match="'num_classes' cannot apply to a file"):
        th.load_model(path, num_classes=2, **options)


def test_a_scripts_whole_model_loads_with_trust_and_its_source(tmp_path):
    source, path, output = project(tmp_path / "project"), tmp_path / "net.pt", tmp_path / "out.pt"
    subprocess.run([sys.executable, "-B", source, path, output], check=True)
    with pytest.raises(th.ModelError, match=r"'Net' in the module '__main__'.*`source`"):
        th.load_model(path, trust=True)
    model = th.load_model(path, source=source, trust=True)
    same(model(torch.ones(2, 4)), torch.load(output))


def test_a_whole_model_inside_a_checkpoint(net, saved):
    x = torch.randn(2, 4)
    same(th.load_model(saved({"epoch": 1, "model": net}), trust=True)(x), net(x))
    path = saved({"model": Net(), "state_dict": net.state_dict()})
    with pytest.raises(th.ModelError, match="whole model as 'model', and weights as 'state_dict'"):
        th.load_model(path, trust=True)
    assert isinstance(th.load_model(path, trust=True, part="model"), Net)
    check_loads(path, net, trust=True, part="state_dict")
    with pytest.raises(th.ModelError, match="has the models 'a', 'b'"):
        th.load_model(saved({"a": net, "b": Net()}), trust=True)


class MakesAFolder:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


@pytest.mark.parametrize("is_zipped", [True, False])
def test_a_files_code_runs_only_with_trust(net, saved, tmp_path, is_zipped):
    sign = tmp_path / "it ran"
    content = {"model": net.state_dict(), "note": MakesAFolder(sign)}
    path = saved(content, _use_new_zipfile_serialization=is_zipped)
    for options in ({}, {"architecture": Net}, {"source": project(tmp_path / "project")}):
        with pytest.raises(th.ModelError, match="runs any code that its author put there"):
            th.load_model(path, **options)
    with pytest.raises(th.ArgumentError, match="`trust` must be true or false"):
        th.load_model(path, architecture=Net, trust="no")
    assert not sign.exists()
    check_loads(path, net, trust=True)
    assert sign.exists()


POINTER = textwrap.dedent("""\
    version https://git-lfs.github.com/spec/v1
    oid sha256:0000
    size 1234
    """).encode()


@pytest.fixture
def no_hub(monkeypatch):
    def asked(*args, **kwargs):
        pytest.fail("The hub was asked.")

    monkeypatch.setattr("huggingface_hub.hf_hub_download", asked)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (POINTER, "Git LFS pointer.*git lfs pull"),
        (b"", "truncated"),
        (b"<!DOCTYPE html><html>", "web page"),
        (b"\x08\x07\x12\x07pytorch onnx", "no file that torch or safetensors wrote"),
        (pickle.dumps([1, 2], 2), r"pickle that torch.save\(\) did not write"),
    ],
)
def test_a_file_that_is_no_model_is_named_for_what_it_is(tmp_path, no_hub, content, message):
    (tmp_path / "net.pt").write_bytes(content)
    with pytest.raises(th.ModelError, match=message):
        th.load_model(tmp_path / "net.pt", architecture=Net)


@pytest.mark.parametrize("share", [0.01, 0.3, 0.6, 0.99])
@pytest.mark.parametrize("trust", [False, True])
def test_a_truncated_file_is_called_so(net, saved, tmp_path, share, trust):
    safetensors.torch.save_file(net.state_dict(), tmp_path / "net.safetensors")
    old = saved(net.state_dict(), "old.pt", _use_new_zipfile_serialization=False)
    for path in (tmp_path / "net.safetensors", old, saved(net.state_dict())):
        content = path.read_bytes()
        path.write_bytes(content[: int(len(content) * share)])
        with pytest.raises(th.ModelError, match="truncated"):
            th.load_model(path, architecture=Net, trust=trust)


def test_torchscript_is_refused_with_a_way_out(net, tmp_path):
    torch.jit.trace(net, torch.ones(2, 4)).save(tmp_path / "net.pt")
    with pytest.raises(th.ModelError, match=r"TorchScript.*state_dict"):
        th.load_model(tmp_path / "net.pt", trust=True)


def test_paths_are_never_looked_for_on_the_hub(net, saved, tmp_path, monkeypatch, no_hub):
    monkeypatch.chdir(tmp_path)
    saved(net.state_dict())
    saved(net.state_dict(), "gpt2")
    for name, message in [
        ("net.pt", "holds only weights.*`architecture`"),
        ("gpt2", "holds only weights"),
        ("nett.pt", "no such file. Did you mean 'net.pt'"),
        ("models/net.pt", "Nor is there a folder"),
        ("./gpt3", "no such file"),
        (".", "has no config.json.*'net.pt'"),
    ]:
        with pytest.raises(th.ModelError, match=message):
            th.load_model(name)
    with pytest.raises(th.ModelError, match=r"`source` is .*nte.py', but there is no such file"):
        th.load_model("net.pt", source="nte.py", architecture="Net")


def test_a_folders_pointer_and_truncated_weights_are_named(tmp_path):
    from tiny import tiny

    tiny("bert").save_pretrained(tmp_path)
    file = tmp_path / "model.safetensors"
    for content, message in [(file.read_bytes()[:5000], "truncated"), (POINTER, "Git LFS")]:
        file.write_bytes(content)
        with pytest.raises(th.ModelError, match=message):
            th.load_model(tmp_path)


def test_fastais_export_gives_the_learner_with_its_transforms(tmp_path, photos):
    from fastai.vision import all as vision

    loaders = vision.ImageDataLoaders.from_lists(
        tmp_path,
        photos * 2,
        ["cat", "other", "other", "other"] * 2,
        item_tfms=vision.Resize(16),
        batch_tfms=vision.Normalize.from_stats(*vision.imagenet_stats),
        bs=2,
        num_workers=0,
    )
    net = nn.Sequential(nn.Conv2d(3, 2, 3), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    vision.Learner(loaders, net).export()
    with pytest.raises(th.ModelError, match="set `trust`"):
        th.load_model(tmp_path / "export.pkl")
    learner = th.load_model(tmp_path / "export.pkl", trust=True)
    assert th.class_names(learner) == ["cat", "other"]
    assert not learner.model.training
    with learner.no_bar():
        expected = vision.load_learner(tmp_path / "export.pkl").predict(photos[0])[2]
    same(torch.as_tensor(th.run_model(learner, photos[:1]).softmax(1)[0].tolist()), expected)
    assert th.layer_info(learner)[1].output_shape == (1, 2, 14, 14)


def test_an_exported_learner_has_a_table_or_asks_for_a_size(tmp_path):
    import pandas as pd
    from fastai.tabular import all as tabular

    frame = pd.DataFrame({"a": list("xyxy"), "b": [1.0, 2, 3, 4], "y": list("nnpp")})
    loaders = tabular.TabularDataLoaders.from_df(
        frame, tmp_path, [tabular.Categorify], ["a"], ["b"], "y", valid_idx=[0], bs=2
    )
    trained = tabular.tabular_learner(loaders, layers=[3])
    trained.export()
    learner = th.load_model(tmp_path / "export.pkl", trust=True)
    assert th.layer_info(learner).totals == th.layer_info(trained).totals
    same(th.run_model(learner, frame), th.run_model(trained, frame))
    loaders = tabular.DataLoaders.from_dsets(*[[(torch.ones(2), 1)] * 2] * 2, path=tmp_path, bs=2)
    loaders.loaders = [loader.new([]) for loader in loaders.loaders]
    with pytest.raises(th.ArgumentError, match="`input_size`"):
        th.layer_info(tabular.Learner(loaders, nn.Linear(2, 2), nn.CrossEntropyLoss()))


SCALED = """
import os, sys, torch
{top}
class Scaled(torch.nn.Linear):
    def __init__(self):
        super().__init__(1, 1, False)
    def forward(self, x):
        {inside}
        return super().forward(x) * SCALE
"""


def scaled_project(folder, scale, place="model.py", top="from scales import SCALE", inside="pass"):
    (folder / place).parent.mkdir(parents=True)
    (folder / "scales.py").write_text(f"SCALE = {scale}")
    (folder / place).write_text(SCALED.format(top=top, inside=inside))
    torch.save({"weight": torch.ones(1, 1)}, folder / "weights.pt")
    return th.load_model(folder / "weights.pt", source=folder / place, architecture="Scaled")


def test_one_project_never_gets_anothers_modules_in_silence(tmp_path):
    top = "sys.path.append(os.path.join(os.path.dirname(__file__), '..'))\nfrom scales import SCALE"
    models = [scaled_project(tmp_path / str(n), n, "nets/model.py", top) for n in (2, 3)]
    assert [model(torch.ones(1)).item() for model in models] == [2, 3]
    torch.save(scaled_project(tmp_path / "whole", 4), whole := tmp_path / "whole.pt")
    late = {"top": "import scales", "inside": "from scales import SCALE"}
    scaled_project(tmp_path / "late", 5, **late)
    with pytest.raises(th.ModelError, match="as `source`"):
        th.load_model(whole, trust=True)
    (old := tmp_path / "whole" / "old.py").write_text(SCALED.format(top="SCALE = 6", inside="pass"))
    with pytest.warns(th.TorchhooksWarning) as caught:
        assert th.load_model(whole, trust=True, source=old)(torch.ones(1)).item() == 4
    messages = " ".join(str(warning.message) for warning in caught)
    assert "'Scaled' of 'model.py'" in messages and "'scales' inside a function" in messages


def test_lightnings_hyperparameters_arrive_however_they_were_given(tmp_path):
    import pytorch_lightning as pl

    class Listed(pl.LightningModule):
        def __init__(self, width=1, scale=1.0):
            super().__init__()
            self.save_hyperparameters()
            self.linear, self.offset = nn.Linear(width, 1), 0

        def on_save_checkpoint(self, checkpoint):
            checkpoint["offset"] = 50

        def on_load_checkpoint(self, checkpoint):
            self.offset = checkpoint["offset"]

    class Configured(pl.LightningModule):
        def __init__(self, config):
            super().__init__()
            self.save_hyperparameters(config)
            self.linear, self.offset = nn.Linear(4, 1), config["offset"]

    for model, args in ((Listed(4, 2.5), [4]), (Configured({"scale": 2.5, "offset": 50}), None)):
        trainer = pl.Trainer(logger=False, accelerator="cpu")
        trainer.strategy.connect(model)
        trainer.save_checkpoint(path := tmp_path / "model.ckpt")
        loaded = th.load_model(path, architecture=type(model), args=args, trust=True)
        assert (loaded.hparams.scale, loaded.offset) == (2.5, 50)


def test_a_module_that_is_built_is_copied(saved):
    built = nn.utils.weight_norm(nn.Linear(2, 2))
    before = built.bias.clone()
    loaded = th.load_model(saved(built.state_dict() | {"bias": torch.ones(2)}), architecture=built)
    assert loaded.bias.tolist() == [1, 1] and torch.equal(built.bias, before)


def test_a_function_is_found_in_a_module_of_its_own_name():
    model = th.load_model(None, "meta", pretrained=False, architecture="torchvision.models.alexnet")
    assert type(model).__name__ == "AlexNet"


def test_rounded_buffers_and_deeper_weights_are_not_passed_over(saved):
    state = nn.BatchNorm1d(1).state_dict() | {
        "running_mean": torch.tensor([1e9 + 0.5], dtype=float)
    }
    with pytest.warns(th.TorchhooksWarning, match="'running_mean' is narrower"):
        th.load_model(saved(state), architecture=nn.BatchNorm1d, args=[1])
    with pytest.raises(th.ModelError, match=r"weights as 'best\.state'"):
        th.load_model(saved({"model": nn.BatchNorm1d(1), "best": {"state": state}}), trust=True)
