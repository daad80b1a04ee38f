version: "2"
linters:
  enable: [bodyclose, errorlint, gocritic, misspell, nilerr, revive, unconvert, usetesting]
  settings:
    misspell:
      ignore-rules: [cancelled, cancelling]
  exclusions:
    presets: [std-error-handling]
formatters:
  enable: [gofmt, goimports]
  settings:
    goimports:
      local-prefixes: [github.com/sluice/sluice]
