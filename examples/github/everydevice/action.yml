name: Install everydevice
description: Python and the everydevice command. Only the tests need torch, and their project brings it.

runs:
  using: composite
  steps:
    - uses: actions/setup-python@v6
      with:
        python-version: "3.12"
    - shell: bash
      env:
        # Where pip finds everydevice, which is not on PyPI. Pin it: it runs with your write token.
        # For example: git+https://HOST/OWNER/everydevice@COMMIT
        SOURCE: ""
      run: |
        : "${SOURCE:?set it in .github/everydevice/action.yml}"
        python -m pip install --quiet uv
        echo "torch; sys_platform == 'never'" > "$RUNNER_TEMP/no-torch.txt"
        python -m uv pip install --system --no-config --overrides "$RUNNER_TEMP/no-torch.txt" \
          "everydevice[github] @ $SOURCE"
