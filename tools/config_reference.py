"""Writes the tables of keys in docs/configuration.md from the dataclasses."""

import dataclasses
from pathlib import Path
from typing import Any, cast

from omegaconf import OmegaConf

from sslrun.commands.check.config import CheckConfig
from sslrun.commands.compare.config import CompareConfig
from sslrun.commands.doctor.config import DoctorOptions
from sslrun.commands.embed.config import EmbedConfig
from sslrun.commands.submit.config import ClusterConfig
from sslrun.config.compose import register_defaults
from sslrun.config.parse import SECTIONS
from sslrun.config.schema import Config, defaults_of
from sslrun.config.validate import shown
from sslrun.data.config import SMALL_IMAGE_SIDE, PackConfig
from sslrun.evaluation.protocols.registry import PROTOCOLS
from sslrun.methods.registry import METHODS
from sslrun.models.registry import MODEL_CONFIGS
from sslrun.settings import rules_of
from sslrun.weights.config import ExportConfig, NetworkRunConfig

ROOT = Path(__file__).parents[1]
PAGE = ROOT / "docs" / "configuration.md"
MARKER = "<!-- From here on, `python -m tools.config_reference` writes this page. -->\n"


def loss_values(name: str, size: int) -> dict[str, Any]:
    """The values that `loss=NAME` gets. Reading its file takes far less time than composing a config."""
    register_defaults()
    group = OmegaConf.load(ROOT / "configs" / "loss" / f"{name}.yaml")
    usual = {"model": {"name": "convnet"}, "train": defaults_of(SECTIONS["train"]), "data": {"size": size}}
    config = OmegaConf.merge(usual, group if "loss" in group else {"loss": group})
    return defaults_of(METHODS[name].Config) | cast(dict[str, Any], OmegaConf.to_container(config.loss, resolve=True))


def table(
    title: str, prefix: str, schema: type, columns: dict[str, dict[str, Any]] | None = None, resumes: bool = True
) -> str:
    """`columns` has the defaults under each heading, where they are not the schema's."""
    columns = columns or {"Default": defaults_of(schema)}
    lines = [f"\n### {title}\n", f"| Key | {' | '.join(columns)} | Meaning |", "|---" * (len(columns) + 2) + "|"]
    for field in dataclasses.fields(schema):
        rules = rules_of(field)
        if not rules.doc or (field.name == "name" and not rules.choices):
            continue
        default = " | ".join(
            f"`{shown(values[field.name])}`" if field.name in values else "required" for values in columns.values()
        )
        choices = f" One of {', '.join(f'`{choice}`' for choice in rules.choices)}." if rules.choices else ""
        mark = " †" if rules.operational and resumes else ""
        lines.append(f"| `{prefix}{field.name}`{mark} | {default} | {rules.doc}{choices} |")
    return "\n".join(lines) + "\n"


def page() -> str:
    tables = [table("seed", "", Config)]
    for section, schema in SECTIONS.items():
        if section == "model":
            for variant in dict.fromkeys(MODEL_CONFIGS.values()):
                names = ", ".join(name for name, other in MODEL_CONFIGS.items() if other is variant)
                tables.append(table(f"model: {names}", "model.", variant))
        elif section == "loss":
            shipped = {name: method for name, method in METHODS.items() if method.__module__.startswith("sslrun.")}
            sizes = {f"Up to {SMALL_IMAGE_SIDE} pixels": SMALL_IMAGE_SIDE, "Above": SMALL_IMAGE_SIDE + 1}
            for name, method in shipped.items():
                columns = {heading: loss_values(name, size) for heading, size in sizes.items()}
                tables.append(table(f"loss: {name}", "loss.", method.Config, columns))
        else:
            tables.append(table(section, f"{section}.", schema))
    tables.append(table("cluster (`sslrun submit` only)", "cluster.", ClusterConfig))
    tables.append(table("check (`sslrun check` only)", "check.", CheckConfig))
    tables.append(table("doctor (`sslrun doctor` only)", "doctor.", DoctorOptions))
    tables.append(table("pack (`sslrun pack` only)", "pack.", PackConfig))
    tables.append(table("run (`sslrun evaluate`, `embed` and `export`)", "run.", NetworkRunConfig))
    for name, protocol in PROTOCOLS.items():
        tables.append(table(f"`sslrun evaluate eval={name}`", "eval.", protocol.Config, resumes=False))
    tables.append(table("`sslrun compare`", "compare.", CompareConfig, resumes=False))
    tables.append(table("`sslrun embed`", "eval.", EmbedConfig, resumes=False))
    tables.append(table("`sslrun export`", "", ExportConfig))
    return PAGE.read_text().partition(MARKER)[0] + MARKER + "".join(tables)


if __name__ == "__main__":
    PAGE.write_text(page())
