"""Installs the package into fresh environments. Run `pytest -m packaging`; pip needs an index."""

import importlib.metadata
import json
import os
import shutil
import subprocess
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

import pytest
import torch
from packaging.requirements import Requirement

pytestmark = pytest.mark.packaging

ROOT = Path(__file__).parents[2]
NO_COMPILER = {"CC": "no-such-compiler"}
PIP = [sys.executable, "-m", "pip"]


def run(*command, cwd=None, status=0, **variables):
    inherited = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"}
    done = subprocess.run(
        command, cwd=cwd, env=inherited | variables, capture_output=True, text=True, timeout=600
    )
    assert done.returncode == status, done.stdout[-4000:] + done.stderr[-4000:]
    return done.stderr if status else done.stdout


def link_with_requirements(name, folder):
    distribution = importlib.metadata.distribution(name)
    for top in {file.parts[0] for file in distribution.files} - {"..", "__pycache__"}:
        if not (folder / top).is_symlink():
            (folder / top).symlink_to(distribution.locate_file(top))
    for requirement in map(Requirement, distribution.requires or ()):
        if not requirement.marker or requirement.marker.evaluate({"extra": ""}):
            link_with_requirements(requirement.name, folder)


@pytest.fixture(scope="module")
def borrowed_torch(tmp_path_factory):
    """The installed torch and nothing else, to stand for the user's own."""
    folder = tmp_path_factory.mktemp("torch")
    link_with_requirements("torch", folder)
    return folder


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    """The working tree as a git repository, as an sdist, and as a wheel built from that."""
    clone, dist = tmp_path_factory.mktemp("clone"), tmp_path_factory.mktemp("dist")
    names = run("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=ROOT)
    for name in names.split("\0"):
        if (ROOT / name).is_file():
            (clone / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, clone / name)
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for step in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "--message", "Snapshot"]):
        run(*git, *step, cwd=clone)
    run(sys.executable, "-m", "build", "--outdir", dist, clone, cwd=dist)
    (wheel,), (sdist,) = dist.glob("*.whl"), dist.glob("*.tar.gz")
    return {"wheel": wheel, "sdist": sdist, "git": f"git+{clone.as_uri()}", "clone": clone}


class Environment:
    def __init__(self, folder, borrowed_torch):
        venv.create(folder, symlinks=True)
        self.folder, self.python = folder, folder / "bin" / "python"
        site = sysconfig.get_path("purelib", "posix_prefix", {"base": folder})
        Path(site, "torch.pth").write_text(str(borrowed_torch))

    def install(self, *requirements, **variables):
        # From its cache, pip would reuse the wheel that it built with a compiler.
        options = ["--no-cache-dir", "--no-compile", "--disable-pip-version-check"]
        run(*PIP, "--python", self.python, "install", *options, *requirements, **variables)

    def command(self, *words, status=0):
        return run(self.folder / "bin" / "optim-factory", *words, cwd=self.folder, status=status)

    def train(self, rule):
        job = f"lr: 0.03\nhyperparams:\n  optimizer:\n    optimizer_type: {rule}\n"
        (self.folder / "job.yaml").write_text(job + "    learning_rate: ${lr}\n")
        script = Path(__file__).with_name("main_job.py")
        return json.loads(run(self.python, script, cwd=self.folder))


@pytest.fixture
def environment(tmp_path, borrowed_torch):
    return Environment(tmp_path, borrowed_torch)


@pytest.mark.parametrize("form", ["wheel", "sdist", "git"])
@pytest.mark.parametrize(("compiler", "omegaconf"), [(True, "2.3"), (False, "2.4")])
def test_it_installs_and_trains_beside_the_users_torch(
    sources, environment, form, compiler, omegaconf
):
    environment.install(
        sources[form], f"omegaconf=={omegaconf}.*", **{} if compiler else NO_COMPILER
    )
    facts = environment.train("muon")
    assert facts["gain"] > 10
    assert facts["back ends"] == ["cpu" if compiler or form == "wheel" else "portable"]
    assert Path(facts["package"]).is_relative_to(environment.folder)
    assert Path(facts["torch"]).samefile(torch.__file__)
    assert facts["omegaconf"].startswith(omegaconf)
    assert facts["extras"] == []
    assert "learning_rate: 0.03" in environment.command("check", "job.yaml")


def test_the_wheel_holds_two_typed_packages_for_every_python(sources):
    names = zipfile.ZipFile(sources["wheel"]).namelist()
    packages = {name.partition("/")[0] for name in names if ".dist-info/" not in name}
    assert packages == {"optim_factory", "optim_kernels"}
    assert {f"{package}/py.typed" for package in packages} <= set(names)
    assert "-cp310-abi3-" in sources["wheel"].name


def lowest_versions(wheel):
    """Each requirement but torch, pinned to its lower bound."""
    (distribution,) = importlib.metadata.distributions(path=[str(wheel)])
    requirements = (Requirement(line) for line in distribution.requires)
    return [str(r).replace(">=", "==") for r in requirements if not r.marker and r.name != "torch"]


def test_a_plug_in_and_the_command_work_on_the_lowest_versions(sources, environment):
    plug_in = sources["clone"] / "examples" / "plugin"
    environment.install(sources["wheel"], plug_in, *lowest_versions(sources["wheel"]))
    assert environment.train("signum")["gain"] > 10
    assert "sign of the momentum" in environment.command("list", "signum")
    assert "--dtype" in environment.command("explain", "--help")
    assert "pip install transformers" in environment.command("explain", "a/model", status=1)


def test_the_config_tests_pass_on_omegaconf_2_4(tmp_path):
    """Hydra holds the development environment to 2.3."""
    run(*PIP, "install", "--no-deps", "--target", tmp_path, "omegaconf==2.4.*")
    version = "import omegaconf; print(omegaconf.__version__)"
    assert run(sys.executable, "-c", version, PYTHONPATH=str(tmp_path)).startswith("2.4")
    tests = ["tests/config", "-q", "-k", "not hydra"]
    run(sys.executable, "-m", "pytest", *tests, cwd=ROOT, PYTHONPATH=str(tmp_path))


def test_timms_optimizers_by_name(tmp_path):
    """In a folder of its own: a torchvision that does not match torch breaks transformers."""
    run(*PIP, "install", "--no-deps", "--target", tmp_path, "timm==1.0.32", "torchvision==0.28.0")
    tests = ["tests/optimizer/test_classes.py", "-q", "-k", "timm"]
    printed = run(sys.executable, "-m", "pytest", *tests, cwd=ROOT, PYTHONPATH=str(tmp_path))
    assert "passed" in printed
    assert "skipped" not in printed
