"""Installs each plugin from a wheel and from a git URL, and runs its example outside the checkout.

    python tools/check_installs.py [--only wheel|git] [PLUGIN_FOLDER ...]

Wheels are built from the working tree, and the git URL names the last commit. Each install has an environment
of its own, which borrows from this one the packages that crosstune and the plugin declare, and no others.

The example is what the plugin's README runs after `cd plugins/NAME/example`. A tiny random model stands in
for each one that it names, with the real tokenizer, which is downloaded. crosstune-gguf's example needs
llama.cpp's converter on the PATH.
"""

import argparse
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import tomllib
import venv
from collections.abc import Iterable, Sequence
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement

from crosstune.testing import tiny_model

ROOT = Path(__file__).resolve().parents[1]
WAYS = ("wheel", "git")
PIP = (sys.executable, "-m", "pip", "--disable-pip-version-check")


def run(*command: str | Path, cwd: Path = ROOT, path: str = os.environ["PATH"]) -> str:
    env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"} | {"PATH": path}
    output = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    return subprocess.run(command, cwd=cwd, env=env, text=True, check=True, **output).stdout


def project(folder: Path) -> dict:
    return tomllib.loads((folder / "pyproject.toml").read_text("utf-8"))["project"]


def extras(folder: Path) -> list[str]:
    return ["torch"] if folder == ROOT else list(project(folder).get("optional-dependencies", {}))


def declared(folder: Path) -> list[Requirement]:
    fields = project(folder)
    optional = [text for extra in extras(folder) for text in fields["optional-dependencies"][extra]]
    return list(map(Requirement, fields["dependencies"] + optional))


def borrow(requirements: Iterable[Requirement], folder: Path) -> None:
    """Link into `folder` this environment's copies of these, and of all that they need. pip adds the rest."""
    waiting, seen = set(requirements), set()
    while waiting:
        seen.add(wanted := waiting.pop())
        found = next(iter(metadata.distributions(name=wanted.name)), None)
        if found is None or wanted.name.startswith("crosstune"):
            continue
        for name in {file.parts[0] for file in found.files or ()} - {"..", "__pycache__"}:
            if not (folder / name).is_symlink():
                (folder / name).symlink_to(found.locate_file(name))
        for needed in set(map(Requirement, found.requires or ())) - seen:
            if not needed.marker or any(needed.marker.evaluate({"extra": e}) for e in ("", *wanted.extras)):
                waiting.add(needed)


def requirement(folder: Path, way: str, wheels: Path) -> str:
    name = project(folder)["name"]
    if way == "git":
        here = ROOT.as_uri().replace("file://", "file://localhost")  # An older pip wants a host.
        url = f"git+{here}@{run('git', 'rev-parse', 'HEAD').strip()}"
        url += "" if folder == ROOT else f"#subdirectory={folder.relative_to(ROOT).as_posix()}"
    else:
        if not (wheels / name).exists():
            run(*PIP, "wheel", "--no-deps", "--wheel-dir", wheels / name, folder)
        url = next((wheels / name).glob("*.whl")).as_uri()
    return f"{name}[{','.join(extras(folder))}] @ {url}"


def install(folders: Sequence[Path], requirements: Sequence[str], home: Path) -> Path:
    """Makes an environment in `home`, and gives the folder of its commands."""
    venv.create(home / "venv", symlinks=True)
    paths = sysconfig.get_paths("venv", vars={"base": home / "venv", "platbase": home / "venv"})
    (borrowed := home / "borrowed").mkdir()
    borrow([each for folder in folders for each in declared(folder)], borrowed)
    Path(paths["purelib"], "borrowed.pth").write_text(f"{borrowed}\n")
    python = Path(paths["scripts"], "python")
    run(*PIP, "--python", python, "install", *requirements, cwd=home)
    for module in (project(folder)["name"].replace("-", "_") for folder in folders):
        found = f"importlib.util.find_spec({module!r}).origin"
        origin = run(python, "-c", f"import importlib.util; print({found})", cwd=home)
        if not origin.startswith(paths["purelib"]):
            sys.exit(f"{module} would be imported from {origin.strip()}, which is not the installed copy.")
    return python.parent


def example_commands(plugin: Path) -> str:
    readme = (plugin / "README.md").read_text("utf-8")
    if not (found := re.search(rf"^cd plugins/{plugin.name}/example\n(.+?)^```", readme, re.S | re.M)):
        sys.exit(f"{plugin.name}'s README runs no example. Give it a block with `cd plugins/NAME/example`.")
    return found[1]


def add_stand_ins(example: Path) -> None:
    """A folder comes before a repository of the same name, so the configs stay as they are."""
    from transformers import AutoTokenizer

    configs = "\n".join(file.read_text("utf-8") for file in example.glob("*.yaml"))
    for name in set(re.findall(r"^(?:base_)?model: *(\S+/\S+)", configs, re.M)):
        tokenizer = AutoTokenizer.from_pretrained(name)
        tiny = tiny_model(example / name, vocab_size=len(tokenizer))
        (tiny / "chat_template.jinja").unlink(missing_ok=True)
        tokenizer.save_pretrained(tiny)


def check(plugin: Path, way: str, wheels: Path) -> None:
    commands, folders = example_commands(plugin), (ROOT, plugin)
    with tempfile.TemporaryDirectory() as home:
        scripts = install(folders, [requirement(folder, way, wheels) for folder in folders], Path(home))
        example = Path(home, "example")
        example.mkdir()
        for name in run("git", "ls-files", "-co", "--exclude-standard", cwd=plugin / "example").splitlines():
            (example / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(plugin / "example" / name, example / name)
        add_stand_ins(example)
        script = f"export CROSSTUNE_CACHE=../cache\ncrosstune plugins --check\n{commands}"
        run("sh", "-exc", script, cwd=example, path=f"{scripts}{os.pathsep}{os.environ['PATH']}")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    everyone = sorted(file.parent for file in ROOT.glob("plugins/*/pyproject.toml"))
    parser.add_argument("plugins", nargs="*", type=Path, default=everyone)
    parser.add_argument("--only", choices=WAYS)
    given, failures = parser.parse_args(), 0
    with tempfile.TemporaryDirectory() as wheels:
        for plugin in given.plugins:
            for way in [given.only] if given.only else WAYS:
                try:
                    check(plugin.resolve(), way, Path(wheels))
                    print(f"{plugin.name}, from {way}: ok", flush=True)
                except subprocess.CalledProcessError as error:
                    failures += 1
                    print(f"{plugin.name}, from {way}: FAILED\n{error.stdout[-3000:]}", flush=True)
    sys.exit(1 if failures else 0)


if __name__ == "__main__":
    main()
