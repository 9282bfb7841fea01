"""YAML and JSON text, read with every value left as the user typed it.

YAML's own guesses are often wrong: it takes `1e-3` for text, a class called `no` for false and
`010` for eight. Here only null is recognised, and each setting converts its own value.
"""

from collections.abc import Hashable
from typing import Any

import yaml

from fedgant.common.errors import InputError


# The C parser reads JSON indented with tabs, which the Python one refuses.
class _Loader(yaml.CSafeLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        seen = set()
        for key, _ in node.value:
            if str(key.value) in seen:
                problem = f"the key {key.value} is given twice"
                raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)


_Loader.yaml_implicit_resolvers = {
    first: [(tag, pattern) for tag, pattern in resolvers if tag.endswith((":null", ":merge"))]
    for first, resolvers in yaml.CSafeLoader.yaml_implicit_resolvers.items()
}


def parse_yaml(text: bytes | str, origin: str) -> Any:
    try:
        return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        line = f"line {error.problem_mark.line + 1}: " if error.problem_mark else ""
        raise InputError(
            f"{origin} is not valid YAML or JSON: {line}{error.problem}. "
            "Check the indentation (spaces, not tabs), quotes and commas there."
        ) from None
    except (yaml.YAMLError, UnicodeError):
        raise InputError(f"{origin} is not text that can be read. Save it as UTF-8.") from None
    # PyYAML lets these through, from a value that does not fit its !!tag.
    except (AttributeError, LookupError, RecursionError, TypeError, ValueError):
        raise InputError(f"{origin} has a value that cannot be read. Remove any !!tags.") from None
