"""The manual: its examples, executed on small simulated scans, and its links."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path

import pytest

from splatlabel.cli import entry_point
from splatlabel.config import settings
from tests.support.catalog_fixtures import start_serve_process
from tests.support.random_weights import create_promptda
from tests.support.runs import MINIMAL_OPTIONS, QUICK_OPTIONS, CliResult, PipelineOutput

ROOT = Path(__file__).parents[1]
PAGE_PATHS = {path.name: path for path in (ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md")))}
PAGES = {name: path.read_text() for name, path in PAGE_PATHS.items()}
DOCUMENTED_SEGMENT = "sim-0"
DOCUMENTED_CATALOG_URL = "rerun+http://127.0.0.1:51234"
EXTERNAL_PROGRAMS = {".", "cuobjdump", "docker", "helm", "kubectl", "make", "python3", "rerun", "torchrun", "uv"}
"""Programs whose examples are not executed: they install or download software, or need containers or GPUs."""
FINETUNE_OPTIONS = ["--model=./promptda", "--network-size=56", "--steps=1", "--batch-size=2", "--workers=1"]


def find_code_blocks(page, language_pattern):
    """Return the (language, code) of each fenced block of `page` whose language matches."""
    return re.findall(rf"```({language_pattern})\n(.*?)```", PAGES[page], re.DOTALL)


def split_commands(shell_code):
    """Return the arguments of each command in `shell_code`, without its leading variable assignments."""
    lines = re.sub(r"^(\w+=\S* ?)+", "", shell_code.replace("\\\n", ""), flags=re.MULTILINE).splitlines()
    return [arguments for line in lines if (arguments := shlex.split(line, comments=True))]


def list_examples(page):
    """Return the examples to execute, in order: Python source as a string, and a command as a list of arguments.

    A shell block with `submit` needs a cluster, so `test_commands_parse` only parses it.
    """
    examples = []
    for language, code in find_code_blocks(page, "sh|python"):
        if language == "python":
            examples.append(code)
        elif "splatlabel submit" not in code:
            examples += [arguments for arguments in split_commands(code) if arguments[0] not in EXTERNAL_PROGRAMS]
    return examples


@dataclass
class ExampleRunner:
    """Executes examples in the working directory, and collects their output."""

    request: pytest.FixtureRequest
    exit_stack: ExitStack
    demo: PipelineOutput
    """A small labelled store that replaces that of `make demo`."""
    catalog_url: str = DOCUMENTED_CATALOG_URL
    cli_results: list[CliResult] = field(default_factory=list)
    python_output: str = ""

    def run_example(self, example):
        if isinstance(example, str):
            self._run_python(self._replace_placeholders(example))
        else:
            self._run_command([self._replace_placeholders(argument) for argument in example])

    def _replace_placeholders(self, text):
        return text.replace(DOCUMENTED_SEGMENT, self.demo.segment).replace(DOCUMENTED_CATALOG_URL, self.catalog_url)

    def _run_python(self, source):
        capsys = self.request.getfixturevalue("capsys")
        capsys.readouterr()
        exec(source, {})
        self.python_output += capsys.readouterr().out

    def _run_command(self, command):
        cli = self.request.getfixturevalue("cli")
        match command:
            case ["python", *arguments]:
                subprocess.run([sys.executable, *arguments], check=True)
            case ["splatlabel", "serve", *arguments] if "--catalog" not in arguments:
                _, self.catalog_url = self.exit_stack.enter_context(
                    start_serve_process(*arguments, log_path=Path("serve.log"))
                )
                assert self.catalog_url, Path("serve.log").read_text()
            case ["splatlabel", "view", *arguments] if "--screenshot" not in arguments:
                cli("view", *arguments).assert_input_error("no display")
            case ["splatlabel", "doctor", *arguments]:
                self._record_success(cli("doctor", *arguments, "--timeout=300"))
            case ["splatlabel", "run", *arguments] if "s3://bucket/captures" in arguments:
                self._record_success(self._run_with_s3(arguments))
            case ["splatlabel", "run", "kitchen.zip", *arguments]:
                self._record_success(cli("run", "kitchen.zip", *arguments, *QUICK_OPTIONS))
            case ["splatlabel", "finetune", *arguments]:
                create_promptda("tiny").save_pretrained("promptda")
                self._record_success(cli("finetune", *arguments, *FINETUNE_OPTIONS))
            case ["splatlabel", *arguments]:
                self._record_success(cli(*arguments))
            case _:
                pytest.fail(f"`{shlex.join(command)}` is neither executed nor in EXTERNAL_PROGRAMS")

    def _run_with_s3(self, arguments):
        s3 = self.request.getfixturevalue("s3")
        s3.upload(self.request.getfixturevalue("three_scan_corpus"), "bucket/manual")
        arguments = [argument.replace("bucket/captures", "bucket/manual") for argument in arguments]
        process = s3.run_cli("run", *arguments, *MINIMAL_OPTIONS)
        return CliResult(process.returncode, process.stdout, process.stderr)

    def _record_success(self, result):
        assert result.exit_code == 0, result.out + result.err
        self.cli_results.append(result)


@pytest.fixture
def runner(request, corpus, labelled_output, scannerapp_export, get_export_path, tmp_path, monkeypatch):
    """Yield an `ExampleRunner` in a directory with the files that the manual assumes, and no display or cluster."""
    for name in [name for name in os.environ if name.startswith(("ARGO_", "KUBECONFIG")) or name.endswith("DISPLAY")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    demo = labelled_output.copy(tmp_path / "demo")
    shutil.copytree(corpus, demo.root / "scans")
    shutil.make_archive("kitchen", "zip", scannerapp_export)
    shutil.copy(get_export_path("r3d"), "hall.r3d")
    Path("examples").symlink_to(ROOT / "examples")
    with ExitStack() as exit_stack:
        yield ExampleRunner(request, exit_stack, demo)


def assert_example_output(page, runner):
    """Assert what the text of `page` says about the output of its examples."""
    segment = runner.demo.segment
    match page:
        case "README.md" | "tutorial.md":
            assert len(list(Path().glob("files/kitchen-*/wide/depth/frame_*.png"))) >= 12
            assert Path("labels/report/index.html").exists()
        case "export.md":
            assert Path(f"files/{segment}/mesh.ply").exists()
            assert [path.name for path in Path(f"depth/{segment}").glob("[!.]*")] == ["wide"]
        case "layers.md":
            assert int(runner.python_output) == runner.demo.read_record("render")["facts"]["frames"]["wide"]
        case "report.md":
            assert Path("good.txt").read_text().splitlines() == ["segment", segment]
        case "sources.md":
            (result,) = runner.cli_results
            status_counts, next_command = result.out.splitlines()[-2:]
            assert status_counts == "5 labelled"
            assert re.fullmatch(r"Next: .*splatlabel report labels", next_command)
        case "training.md":
            assert f"{segment} labelled []" in runner.python_output
        case "usage.md":
            assert [result.executed_stages for result in runner.cli_results] == [
                ["render"],
                ["evaluate"],
                ["publish"],
                ["evaluate", "publish"],
            ]
        case "viewing.md":
            assert Path(f"{segment}.png").exists()
            assert f"segment_id={segment}" in runner.python_output


@pytest.mark.parametrize("page", [page for page in PAGES if list_examples(page)])
def test_examples_execute(page, runner):
    """The parameters come from the manual itself, so a new page or example is executed without being listed here."""
    for example in list_examples(page):
        runner.run_example(example)
    assert_example_output(page, runner)


def test_commands_parse():
    shell_code = "".join(code for page in PAGES for _, code in find_code_blocks(page, "sh"))
    commands = [arguments for program, *arguments in split_commands(shell_code) if program == "splatlabel"]
    assert "submit" in {subcommand for subcommand, *_ in commands}
    for arguments in commands:
        entry_point._build_parser().parse_args(arguments)


@pytest.mark.parametrize("page", PAGES)
def test_code_blocks_have_a_known_language(page):
    """An example fenced as `bash`, or with no language, would never be executed."""
    opening_fences = re.findall(r"^ *```(.*)", PAGES[page], re.MULTILINE)[::2]
    assert set(opening_fences) <= {"csv", "python", "sh", "text", "toml"}


@pytest.mark.parametrize("page", PAGES)
def test_make_targets_exist(page):
    phony_lines = re.findall(r"^\.PHONY: (.*)", (ROOT / "Makefile").read_text(), re.MULTILINE)
    shell_code = "".join(code for _, code in find_code_blocks(page, "sh"))
    documented_targets = re.findall(r"`make ([a-z-]+)", PAGES[page])
    documented_targets += re.findall(r"^make ([a-z-]+)", shell_code, re.MULTILINE)
    assert set(documented_targets) <= set(" ".join(phony_lines).split())


def list_anchors(path):
    """Return the anchor that GitHub generates for each heading of the Markdown file at `path`."""
    headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("page", PAGES)
def test_relative_links_resolve(page):
    for relative_path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", PAGES[page]):
        target_path = PAGE_PATHS[page].parent / (relative_path or page)
        assert target_path.exists(), relative_path
        if anchor:
            assert anchor in list_anchors(target_path), relative_path


def test_readme_links_to_every_page():
    linked_pages = set(re.findall(r"^\| \[.*?\]\(docs/(.*?)\)", PAGES["README.md"], re.MULTILINE))
    assert linked_pages == {path.name for path in ROOT.glob("docs/*.md")}


def test_settings_example_is_valid(tmp_path):
    ((_, toml_text),) = find_code_blocks("settings.md", "toml")
    config_path = tmp_path / "settings.toml"
    config_path.write_text(toml_text)
    assert settings.read_overrides(config_path, [])["fit"] == {"steps": 5000}


def test_settings_table_is_current():
    assert settings.format_settings_table() in PAGES["settings.md"]
