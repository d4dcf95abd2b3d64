# Models of the protocols. docs/development.md says what each checks.
