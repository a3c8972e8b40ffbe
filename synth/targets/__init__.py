"""One folder for each target, behind `Target` and `Runtime`. Only `registry` imports those folders."""
