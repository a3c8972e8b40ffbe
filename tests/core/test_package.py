import subprocess
import sys

import synth


def test_every_public_name_resolves():
    assert all(getattr(synth, name).__name__ == name for name in synth.__all__)
    assert set(synth.__all__) <= set(dir(synth))


def test_importing_and_help_load_no_heavy_library():
    script = (
        "import sys, synth, synth.cli\n"
        "for name in synth.cli.cli.list_commands(None): synth.cli.cli.get_command(None, name)\n"
        "print([name for name in ('numpy', 'scipy', 'ortools', 'torch', 'rich') if name in sys.modules])"
    )
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout == "[]\n"
