"""What jedi and pyright, which read the source and the stubs, see of the running library."""

import inspect
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import autodiff as ad

jedi = pytest.importorskip("jedi")

ROOT = Path(__file__).resolve().parent.parent
PRELUDE = """\
import numpy as np
import autodiff as ad
import autodiff as torch
import nn
import nn.functional as F
import optim

x, w = ad.randn(4, 2), ad.ones(2, 3, requires_grad=True)
"""
NAMESPACES = """
x ad F nn optim ad.amp ad.autograd ad.autograd.functional ad.backends ad.cuda ad.distributions ad.fft ad.func ad.linalg
ad.nn ad.nn.functional ad.optim ad.special ad.testing ad.utils ad.utils.checkpoint ad.utils.data nn.data
nn.data.datasets nn.data.transforms nn.init nn.metrics nn.models nn.ops nn.parallel nn.plots nn.search nn.utils
nn.utils.rnn optim.lr_scheduler
"""
# Expressions, with the type that each has when run.
EXPRESSIONS = """\
ad.relu(x @ w + 1).sum(0)
x[0].exp().mul_(2)
(x * 2 / 3 - x**2).mT
x.to(ad.float64).float().view(-1)
x.max()
x.max(x)
x.max(1)
x.max(1).indices
x.median()
x.sort().values
x.size()
x.size(0)
x.nonzero()
x.split(split_size=2)[0]
ad.where(x > 0, x, 0.0)
ad.atleast_3d(x)
x.is_floating_point()
ad.sum(np.ones(3), axis=0, keepdims=True)
ad.softmax(x, axis=1)
ad.exp(input=x, out=ad.zeros(4, 2))
ad.cat([x, x], dim=1)
ad.LongTensor([1, 2])
ad.linalg.inv(x.T @ x)
ad.linalg.svd(x).Vh
ad.det(input=x.T @ x)
ad.fft.rfft(x)
ad.special.expit(x)
F.conv1d(input=x[None], weight=ad.ones(1, 4, 1))
F.max_pool1d(x, 2)
F.relu_(x)
torch.nn.functional.cross_entropy(x, ad.zeros(4).long())
nn.Linear(2, 3)(x)
nn.MSELoss()(x, x)
optim.SGD([w], lr=0.1)
""".splitlines()
# jedi has no rule for these operators.
PYRIGHT_ONLY = ["-x", "1 - x", "x > 0", "x == x", "~(x > 0) & (x < 1)", "abs(x)", "next(iter(x))", "x.numpy().ndim"]
MISTAKES = ["x.summ()", "x.sum(dims=0)", "ad.relu()", "ad.linalg.invert(x)", "F.softmax(x, dims=1)"]
IMPORTS = [
    "from autodiff.nn import Linear",
    "from autodiff.nn.functional import relu",
    "from autodiff.nn.data.transforms import Compose",
    "from autodiff.nn.init import normal_",
    "from autodiff.nn.parameter import Parameter",
    "from autodiff.nn.utils.rnn import pad_sequence",
    "from autodiff.optim.lr_scheduler import StepLR",
    "from autodiff.utils.checkpoint import checkpoint",
    "from autodiff.utils.data import DataLoader",
]


def run(expression):
    scope = {}
    exec(PRELUDE, scope)
    return eval(expression, scope)


def public(namespace):
    """The library's own names in a namespace. Modules that are there only because something imported them are not."""
    owner = ad.Tensor if namespace == "x" else run(namespace)
    found = {name: getattr(owner, name) for name in getattr(owner, "__all__", dir(owner)) if name[0] != "_"}
    if not {"__all__", "__path__"} & set(vars(owner)) and namespace not in ("x", "ad.special"):
        # A plain module imports for its own use.
        return {name: value for name, value in found.items() if getattr(value, "__module__", "") == owner.__name__}
    return {
        name: value
        for name, value in found.items()
        if name not in ("lazy_names", "TYPE_CHECKING") and not inspect.ismodule(value)
        if not callable(value) or value.__module__.startswith("autodiff")
    }


def script(code):
    return jedi.Script(PRELUDE + code, project=jedi.Project(ROOT), environment=jedi.InterpreterEnvironment())


@pytest.fixture(scope="module", autouse=True)
def own_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(jedi.settings, "cache_directory", str(tmp_path_factory.mktemp("jedi")))
        yield


def test_the_stubs_are_current():
    check = subprocess.run([sys.executable, ROOT / "tools/stubs.py", "--check"], capture_output=True, text=True)
    assert not check.returncode, check.stderr


def test_dir_lists_lazy_names_without_loading_them():
    program = """
import sys, autodiff as ad
assert {"nn", "optim", "func", "utils", "draw", "relu"} <= set(dir(ad)) and "detect_anomaly" in dir(ad.autograd)
assert {"models", "summary", "Linear"} <= set(dir(ad.nn)) and "data" in dir(ad.utils)
assert not {"autodiff.func", "autodiff.inspection.drawing", "autodiff.nn.models"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", program], cwd=ROOT, check=True)


def check_completions(namespaces):
    for namespace in namespaces:
        offered = {each.name for each in script(f"{namespace}.").complete()}
        inner = {other.rpartition(".")[2] for other in NAMESPACES.split() if other.rpartition(".")[0] == namespace}
        assert not {*public(namespace), *inner} - offered, namespace


def undescribed(namespace, members):
    """The members for which jedi lacks a signature or the docstring."""
    offered = {each.name: each for each in script(f"{namespace}.").complete()}

    def is_described(name, value):
        doc = offered[name].docstring(raw=True)
        if (
            isinstance(value, property) or getattr(value, "__name__", None) != name
        ):  # a second name or a property may have words of its own
            return doc and (not callable(value) or offered[name].get_signatures())
        return doc and " ".join(value.__doc__.split()) in " ".join(doc.split()) and offered[name].get_signatures()

    return [name for name, value in members.items() if not is_described(name, value)]


def test_jedi_offers_every_name_of_the_main_namespaces():
    check_completions(["x", "ad", "F", "nn", "optim", "ad.linalg", "ad.fft"])
    sample = ["sum", "max", "relu_", "float", "data", "grad", "T"]
    assert not undescribed("x", {name: getattr(ad.Tensor, name) for name in sample})
    (signature,) = script("F.conv2d(").get_signatures()
    assert [each.name for each in signature.params] == list(inspect.signature(run("F.conv2d")).parameters)
    assert set(public("x")) <= {each.name for each in script("ad.relu(x @ w + 1).sum(0).").complete()}


@pytest.mark.large
@pytest.mark.parametrize("namespace", NAMESPACES.split())
def test_jedi_describes_every_name(namespace):
    check_completions([namespace])
    # jedi takes `requires_grad` for the assignment in `requires_grad_`, which has no docstring.
    members = [(name, value) for name, value in public(namespace).items() if name != "requires_grad"]
    assert not undescribed(namespace, {name: value for name, value in members if callable(value) or namespace == "x"})


@pytest.mark.large
@pytest.mark.parametrize("expression", EXPRESSIONS)
def test_jedi_completes_a_result(expression):
    result = run(expression)
    names = {name for name in dir(type(result)) if name[0] != "_"} - {"count", "index"}
    assert names <= {each.name for each in script(f"({expression}).").complete()}


def pyright(folder, *files):
    """Its diagnostics, as (file, line from 0, severity, message)."""
    if shutil.which("node") is None:
        pytest.skip("pyright needs Node.js")
    # The wheel's own copy, since the package's launcher may go online for another.
    program = Path(pytest.importorskip("pyright").__file__).parent / "dist/index.js"
    (folder / "pyrightconfig.json").write_text(json.dumps({"typeCheckingMode": "standard"}))
    command = ["node", program, "--outputjson", "--pythonpath", sys.executable, "--project", folder, *files]
    # On the interpreter's path the packages count as installed, so only what they export may be used.
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    report = json.loads(
        subprocess.run(command, capture_output=True, encoding="utf-8", cwd=folder, env=environment).stdout
    )
    assert report["summary"]["filesAnalyzed"] == len(files)
    found = report["generalDiagnostics"]
    return [(Path(d["file"]).name, d["range"]["start"]["line"], d["severity"], d["message"]) for d in found]


def analysed(folder, lines):
    """For each line of a program: the type that it reveals, if any; and the lines with errors, with those."""
    program = [*PRELUDE.splitlines(), *lines]
    (folder / "program.py").write_text("\n".join(program))
    types, errors = {}, {}
    for _, line, severity, message in pyright(folder, folder / "program.py"):
        if severity == "information":
            types[program[line][len("reveal_type(") : -1]] = message.rpartition('" is "')[2][:-1]
        elif severity == "error":
            errors[program[line]] = message
    return types, errors


def test_pyright_gives_each_result_its_real_type_and_finds_only_real_mistakes(tmp_path):
    expressions = EXPRESSIONS + PYRIGHT_ONLY
    types, errors = analysed(tmp_path, [*IMPORTS, *(f"reveal_type({each})" for each in expressions), *MISTAKES])
    assert errors.keys() == set(MISTAKES), errors
    real = {each: type(run(each)).__name__ for each in expressions}
    assert types == real | {"ad.LongTensor([1, 2])": "LongTensor"}
    for line in IMPORTS:
        exec(line, {})
    for line in MISTAKES:
        with pytest.raises((AttributeError, TypeError)):
            run(line)


def test_a_users_nn_and_optim_hide_nothing_from_editors(tmp_path):
    for name in ("nn.py", "optim.py"):
        (tmp_path / name).write_text("MINE = True")
    names = {"ad.nn": "Linear", "ad.nn.functional": "conv2d", "ad.optim": "SGD", "ad.optim.lr_scheduler": "StepLR"}
    project, environment = jedi.Project(tmp_path, added_sys_path=[ROOT]), jedi.InterpreterEnvironment()
    for space, name in names.items():
        code = f"import autodiff as ad\n{space}.{name}("
        assert jedi.Script(code, project=project, environment=environment).get_signatures(), space
    code = "import autodiff.nn.functional as F\nF.conv2d("
    assert jedi.Script(code, project=project, environment=environment).get_signatures()
    reveals = "".join(f"reveal_type({space}.{name})\n" for space, name in names.items())
    (tmp_path / "program.py").write_text(f"import autodiff as ad\n{reveals}")
    found = pyright(tmp_path, tmp_path / "program.py")
    assert [severity for _, _, severity, message in found if "Unknown" not in message] == ["information"] * 4, found


def test_pyright_takes_a_functions_static_methods(tmp_path):
    methods = [f"    @staticmethod\n    def {name}(ctx, x): return x" for name in ("forward", "backward")]
    assert analysed(tmp_path, "\n".join(["class Same(ad.autograd.Function):", *methods]).splitlines()) == ({}, {})


@pytest.mark.large
def test_pyright_knows_every_name_and_signature(tmp_path):
    names = {f"{space}.{name}": value for space in NAMESPACES.split() for name, value in public(space).items()}
    types, errors = analysed(tmp_path, [f"reveal_type({name})" for name in names])
    assert not errors, list(errors)
    assert not {name: types[name] for name in names if re.match(r"(Any|Unknown)$|\(\.\.\.\) ->", types[name])}


@pytest.mark.large
def test_pyright_blames_the_library_for_nothing_in_the_examples(tmp_path):
    # Loops that might not run, a `grad` that might be None, and the types of scikit-learn, NumPy and `sys.stdout`.
    not_ours = r'[uU]nbound|attribute of "None"|attribute "(images|target|reconfigure)"|floating\[Any\]'
    # The example of LoRA imports other people's libraries, and not this one.
    found = pyright(tmp_path, *sorted(set(ROOT.glob("examples/**/*.py")) - {ROOT / "examples/finetune_lora.py"}))
    assert not [each for each in found if not re.search(not_ours, each[-1])]
