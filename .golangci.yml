version: "2"
linters:
  default: standard
  enable:
    - errorlint
    - misspell
    - revive
    - unconvert
  exclusions:
    # Files with a "Code generated" or "automatically generated" header.
    generated: lax
    presets:
      - std-error-handling
formatters:
  enable:
    - gofmt
issues:
  max-issues-per-linter: 0
  max-same-issues: 0
