"""`synth report`: a cluster and its plans on one HTML page. Drawing needs the `report` extra."""

from importlib.util import find_spec

from synth.errors import InputError

if find_spec("matplotlib") is None:
    raise InputError("A report needs matplotlib. Install it, or synth's extra `report`.")
