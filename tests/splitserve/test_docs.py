import re
import shlex

from splitserve.cli import BENCHMARKS, COMMANDS, build_parser
from splitserve.common.config.settings import flag_name
from splitserve.from_vllm.options import OPTIONS, SHORTHANDS
from tests.support.programs import REPOSITORY

DOCS = REPOSITORY / "docs"
PAGES = [REPOSITORY / "README.md", REPOSITORY / "CHANGELOG.md", *sorted(DOCS.glob("*.md"))]
SOURCES = "common", "kernels", "router", "splitserve"
SOURCES += "encode_service", "prefill_service", "decode_service"
FLAGS = {
    flag_name(name)
    for command in (COMMANDS | BENCHMARKS).values()
    for name in command.schema.model_fields
} - {"--model"}
VLLM_FLAGS = set(map(flag_name, [*OPTIONS, *SHORTHANDS, "config", "no_async_scheduling"]))
FENCED = re.compile(r"^```(\w*)\n(.*?)^```", re.MULTILINE | re.DOTALL)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", FENCED.sub("", page.read_text()), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def code_spans(text):
    return re.findall(r"`([^`]+)`", FENCED.sub("", text))


def flags_in(text):
    spans = [span for span in code_spans(text) if span.startswith(("--", "splitserve "))]
    return set(re.findall(r"(?<!\S)--[a-z0-9-]+", " ".join(spans)))


def test_every_link_in_the_docs_leads_somewhere():
    broken = []
    for page in PAGES:
        for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append((page.name, path, anchor))
    assert not broken


def test_both_indexes_list_every_page():
    for index, folder in (REPOSITORY / "README.md", "docs/"), (DOCS / "README.md", ""):
        listed = set(re.findall(rf"\]\({folder}([\w-]+\.md)\)", index.read_text()))
        assert listed >= {page.name for page in DOCS.glob("*.md")} - {"README.md"}


def test_the_command_line_page_lists_exactly_the_flags_that_exist():
    assert flags_in((DOCS / "cli.md").read_text()) - {"--help"} == FLAGS


def test_every_flag_in_the_docs_exists():
    kit = re.findall(r'"(--[a-z-]+)"', (REPOSITORY / "scripts/kit/__main__.py").read_text())
    of_other_programs = {"--help", "--scale", "--set-file", "--values", *kit}
    unknown = {}
    for page in PAGES:
        known = FLAGS | of_other_programs | (VLLM_FLAGS if page.name == "from-vllm.md" else set())
        unknown |= dict.fromkeys(flags_in(page.read_text()) - known, page.name)
    assert not unknown


def test_every_command_in_the_docs_parses():
    blocks = [
        code for page in PAGES for kind, code in FENCED.findall(page.read_text()) if kind == "sh"
    ]
    script = "\n".join(blocks).replace("\\\n", "")
    commands = re.findall(r"^(?:uvx? .*)?splitserve (.*)", script, re.MULTILINE)
    assert commands
    parser = build_parser()
    for command in commands:
        assert parser.parse_args(shlex.split(command, comments=True)).command


def test_every_source_path_in_the_docs_exists():
    folders = "|".join([*SOURCES, "protos", "tests", "scripts", "helm", "examples", r"\.ci"])
    paths = {
        path
        for page in PAGES
        for path in re.findall(rf"(?<=[`\s])(?:{folders})/[\w./-]*(?<!\.)", page.read_text())
    }
    assert paths
    missing = {path for path in paths if not (REPOSITORY / path).exists()}
    assert not missing - {"kernels/3"}  # the name of one of the kit's checks


def test_the_messages_that_troubleshooting_quotes_are_in_the_source():
    files = [file for folder in SOURCES for file in (REPOSITORY / folder).rglob("*.py")]
    source = "\n".join(file.read_text() for file in files)
    source = re.sub(r'"\n\s*f?"', "", source)  # joins a string that spans lines
    page = (DOCS / "troubleshooting.md").read_text()
    messages = re.findall(r"^\|(?: \d+ \|)? `([^`]* [^`]*)` \|", page, re.MULTILINE)
    assert messages
    parts = {part.strip() for message in messages for part in message.split("...")}
    assert not {part for part in parts if part not in source}
