# Tunes what is deployed every night, and opens a pull request when the champion is not what the manifest says.
# Copy it to .github/workflows/ in the repository that holds the manifest. That repository also needs:
# - nightly.yaml, with a job such as {name: chat, baseline: "k8s:deployment/chat", gpus: 8} and a budget of at most 5h
# - the variable AUTOTUNE_PACKAGE: autotune as pip takes it, such as git+https://HOST/PATH.git@COMMIT
# - the secrets KUBECONFIG_TEXT, for an account with the rights of role.yaml, and optionally AUTOTUNE_WEBHOOK_URL
# - the setting "Allow GitHub Actions to create and approve pull requests"
name: autotune

on:
  schedule:
    - cron: "0 1 * * *"
  workflow_dispatch:

concurrency: autotune

permissions:
  contents: write
  pull-requests: write

env:
  JOB: chat
  NAMESPACE: serving
  # What the pull request changes: a manifest, a Kustomize folder or Helm's values.
  MANIFEST: deploy/chat.yaml

defaults:
  run:
    shell: bash

jobs:
  tune:
    # It needs no GPU, but must reach the cluster's API server.
    runs-on: ubuntu-latest
    timeout-minutes: 350
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: pip install "$PACKAGE"
        env:
          PACKAGE: ${{ vars.AUTOTUNE_PACKAGE }}

      # The champion and its standard. GitHub drops a cache after 7 days without use, and the job then starts afresh.
      - uses: actions/cache/restore@v4
        with:
          path: nightly
          key: autotune-${{ env.JOB }}-${{ github.run_id }}-${{ github.run_attempt }}
          restore-keys: autotune-${{ env.JOB }}-

      # A regression or a failure fails the run here, and no pull request follows.
      - name: Tune
        run: |
          (umask 077 && printf '%s\n' "$KUBECONFIG_TEXT" > "$RUNNER_TEMP/kubeconfig")
          unset KUBECONFIG_TEXT
          autotune nightly nightly.yaml --job "$JOB" --kube --namespace "$NAMESPACE" --json > "$RUNNER_TEMP/night.json"
        env:
          KUBECONFIG: ${{ runner.temp }}/kubeconfig
          KUBECONFIG_TEXT: ${{ secrets.KUBECONFIG_TEXT }}
          AUTOTUNE_WEBHOOK_URL: ${{ secrets.AUTOTUNE_WEBHOOK_URL }}

      - if: always() && hashFiles('nightly/summary.md') != ''
        run: cat nightly/summary.md >> "$GITHUB_STEP_SUMMARY"
      - if: always()
        uses: actions/cache/save@v4
        with:
          path: nightly
          key: autotune-${{ env.JOB }}-${{ github.run_id }}-${{ github.run_attempt }}

      - name: Open a pull request
        run: |
          night() { python3 -c "import json; print(json.load(open(0))['jobs'][0]['$1'])" < "$RUNNER_TEMP/night.json"; }
          studies="nightly/$JOB/nights" branch="autotune/$JOB" body="$RUNNER_TEMP/body.md"
          title="Deploy the champion of $JOB"

          echo '```text' > "$body"
          autotune apply "$studies/$(night study)" --baseline "$MANIFEST" 2>&1 | tee --append "$body"
          git diff --quiet && exit 0
          printf '```\n\n' >> "$body"
          autotune report "$studies/$(night champion)" --format markdown --output "$RUNNER_TEMP/report.md"
          # The report's summary, without its tables of trials. GitHub takes 65,536 characters.
          sed --regexp-extended '/^## (Relaunches|Best trade-offs|Trials)/,$d' "$RUNNER_TEMP/report.md" >> "$body"
          truncate --size '<60000' "$body"

          git switch --force-create "$branch"
          git -c user.name=autotune -c user.email=autotune@example.invalid commit --all --message "$title"
          git push --force origin "$branch"
          if [ -z "$(gh pr list --head "$branch" --json number --jq '.[].number')" ]; then
            gh pr create --head "$branch" --title "$title" --body-file "$body"
          else
            gh pr edit "$branch" --body-file "$body"
          fi
        env:
          GH_TOKEN: ${{ github.token }}
