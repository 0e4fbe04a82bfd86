# The quick tests at both ends of what pyproject.toml allows. Each function takes a new folder for
# its environment, and is run from the root of the project.

on_lowest_versions() {
    # PyPI has this torch only with gigabytes of CUDA, so it comes from conda-forge.
    local torch
    torch=$(python3 .ci/lowest.py | sed -n 's/^torch==//p')
    micromamba create -y -q -p "$1" -c conda-forge python=3.11 pip "pytorch=$torch.0=cpu_generic*"
    python3 .ci/lowest.py >"$1/all.txt"
    "$1/bin/pip" install -qq -c "$1/all.txt" -e ".[test]"
    "$1/bin/pytest" -q -p no:cacheprovider

    # The other extras need newer versions of some dependencies, so they follow.
    python3 .ci/lowest.py --extras >"$1/extras.txt"
    "$1/bin/pip" install -qq -c "$1/extras.txt" opentelemetry-sdk \
        -e ".[embedded,datasets,otel,pydantic-ai,langchain,agents]"
    "$1/bin/pytest" -q -p no:cacheprovider tests/integrations tests/backends/test_embedded*.py \
        tests/experiments/test_questions.py
}

on_newest_python() {
    micromamba create -y -q -p "$1" -c conda-forge python=3.15 pip
    "$1/bin/pip" install -qq -e ".[test]"
    "$1/bin/pytest" -q -p no:cacheprovider
}
