"""Finds a checkpoint's files, in a folder or on the hub."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from splitserve.common.errors import StartupError

_TEXT_FILES = [
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "chat_template.json",
    "model.safetensors.index.json",
]
_SINGLE_WEIGHTS_FILE = "model.safetensors"


@dataclass(frozen=True, slots=True)
class Checkpoint:
    folder: Path
    hub_id: str | None = None

    @classmethod
    def locate(cls, model: str, revision: str | None = None) -> "Checkpoint":
        """Fetches only the small files, so a model that cannot run costs no large download."""
        path = Path(model).expanduser()
        if path.is_dir():
            if revision is not None:
                raise StartupError(f"{model} is a folder, which has no revisions. Drop --revision.")
            checkpoint = cls(path.resolve())
        elif path.exists() or model.startswith((".", "/", "~")):
            raise StartupError(f"{model} is not a folder. Give a checkpoint's folder or a hub id.")
        else:
            checkpoint = cls(_download(model, revision, _TEXT_FILES), model)
        if not (checkpoint.folder / "config.json").is_file():
            raise StartupError(f"{model} has no config.json. Use a Hugging Face checkpoint.")
        return checkpoint

    def read_json(self, name: str) -> dict[str, Any]:
        """Empty if there is no such file."""
        path = self.folder / name
        try:
            # From bytes, json detects UTF-16 and a byte order mark by itself.
            content = json.loads(path.read_bytes())
        except FileNotFoundError:
            return {}
        except (OSError, ValueError) as error:
            raise StartupError(f"cannot read {path} as JSON ({error}). Repair the file.") from None
        if not isinstance(content, dict):
            raise StartupError(f"{path} does not hold a JSON object. Repair the file.")
        return content

    def weight_files(self) -> list[Path]:
        """Downloads them if need be. Other copies of the weights in a repository stay there."""
        index = self.read_json("model.safetensors.index.json").get("weight_map")
        names = sorted(set(map(str, index.values()))) if isinstance(index, dict) else []
        paths = [self.folder / name for name in names or [_SINGLE_WEIGHTS_FILE]]
        if self.hub_id and not all(path.is_file() for path in paths):
            commit = self.folder.name
            _download(self.hub_id, commit, names or [_SINGLE_WEIGHTS_FILE], show_progress=True)
        for path in paths:
            if not path.is_file():
                raise StartupError(
                    f"{self.hub_id or self.folder} has no {path.name}. "
                    "Use a complete checkpoint in the safetensors format."
                )
        return paths


def _download(
    hub_id: str, revision: str | None, files: list[str], show_progress: bool = False
) -> Path:
    # Imported late: it is slow to import, and a folder does not need it.
    from huggingface_hub import errors, snapshot_download
    from huggingface_hub.utils.tqdm import disable_progress_bars, enable_progress_bars

    if not show_progress:
        disable_progress_bars()
    try:
        return Path(snapshot_download(hub_id, revision=revision, allow_patterns=files))
    except errors.GatedRepoError:
        raise StartupError(
            f"{hub_id} is gated. Accept its terms on huggingface.co, then set HF_TOKEN."
        ) from None
    except Exception as error:
        # The hub's client raises its own errors, its HTTP library's and the file system's.
        cause = str(error.__cause__ or error).strip().partition("\n")[0].rstrip(".")
        at = f" at revision {revision}" if revision else ""
        raise StartupError(
            f"{hub_id} is not a folder, and the hub did not supply it{at} ({cause}). "
            "Check the name and the network, and set HF_TOKEN for a private model."
        ) from None
    finally:
        if not show_progress:
            enable_progress_bars()
