"""A list of the masks' classes is read, or refused with a UserError."""

import contextlib
import tempfile

from sslrun.data.masks.class_list import read_class_list
from sslrun.errors import UserError
from tools.fuzz.parsers import Parser

_CLASS_LISTS = (
    "sky\nroad\ncar\n",
    "name,r,g,b\nsky,128,128,128\nroad,128,64,128\n",
    'id;"class name";colour\n0;sky;#804080\n1;road;(1, 2, 3)\n',
    "# comment\n64 128 64\tAnimal\n192 0 128\tArchway\n",
    "names:\n  0: person\n  1: traffic light\n",
    "label,value\nsky,7\nvoid,-1\n",
)


def _check_class_list(content: bytes) -> None:
    with tempfile.NamedTemporaryFile() as file, contextlib.suppress(UserError):
        file.write(content)
        file.flush()
        for listed in read_class_list(file.name):
            assert listed.number is not None or listed.colour is not None


CLASS_LIST = Parser(
    lambda: [text.encode(code) for text in _CLASS_LISTS for code in ("utf-8", "utf-16")], _check_class_list
)
