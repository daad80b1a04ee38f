package keyname

import "strings"

var globEscaper = strings.NewReplacer(`\`, `\\`, "*", `\*`, "?", `\?`, "[", `\[`, "]", `\]`)

// EscapeGlob returns a pattern for SCAN or an ACL that matches only text.
func EscapeGlob(text string) string { return globEscaper.Replace(text) }
