"""Writes the tables of keys in docs/configuration.md from the dataclasses."""

import dataclasses
from pathlib import Path

from sslrun.config.parse import SECTIONS
from sslrun.config.schema import Config, defaults_of
from sslrun.config.values import shown
from sslrun.data.config import PackConfig
from sslrun.evaluation.protocols import PROTOCOLS, EmbedConfig
from sslrun.interop.config import ExportConfig, NetworkRunConfig
from sslrun.launch.config import ClusterConfig
from sslrun.methods.table import METHODS
from sslrun.models.config import MODEL_CONFIGS
from sslrun.run.check_config import CheckConfig
from sslrun.settings import rules_of

PAGE = Path(__file__).parents[1] / "docs" / "configuration.md"
MARKER = "<!-- From here on, `python -m tools.config_reference` writes this page. -->\n"


def table(title: str, prefix: str, schema: type) -> str:
    lines = [f"\n### {title}\n", "| Key | Default | Meaning |", "|---|---|---|"]
    defaults = defaults_of(schema)
    for field in dataclasses.fields(schema):
        rules = rules_of(field)
        if not rules.doc or (field.name == "name" and not rules.choices):
            continue
        default = f"`{shown(defaults[field.name])}`" if field.name in defaults else "by YAML"
        choices = f" One of {', '.join(f'`{choice}`' for choice in rules.choices)}." if rules.choices else ""
        mark = " †" if rules.operational else ""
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
            tables += [table(f"loss: {name}", "loss.", method.Config) for name, method in shipped.items()]
        else:
            tables.append(table(section, f"{section}.", schema))
    tables.append(table("cluster (`sslrun submit` only)", "cluster.", ClusterConfig))
    tables.append(table("check (`sslrun check` only)", "check.", CheckConfig))
    tables.append(table("pack (`sslrun pack` only)", "pack.", PackConfig))
    tables.append(table("run (`sslrun evaluate`, `embed` and `export`)", "run.", NetworkRunConfig))
    tables += [table(f"`sslrun evaluate eval={name}`", "eval.", schema) for name, schema in PROTOCOLS.items()]
    tables.append(table("`sslrun embed`", "eval.", EmbedConfig))
    tables.append(table("`sslrun export`", "", ExportConfig))
    return PAGE.read_text().partition(MARKER)[0] + MARKER + "".join(tables)


if __name__ == "__main__":
    PAGE.write_text(page())
