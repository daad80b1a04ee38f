package main

import (
	"fmt"
	"slices"
	"strings"

	"github.com/sluice/sluice/sha"
)

const referenceStart = `<!-- Code generated from lua/src. DO NOT EDIT. -->
# Script reference

[Calling the scripts](raw-lua.md) has the rules that they all share. ` + "`scriptctl describe NAME`" + ` prints the same text.

| script | what it is |
|---|---|
`

// renderReference returns the manual's page on the scripts.
func renderReference(scripts []*sha.Script) string {
	var page strings.Builder
	writeRow := func(cells ...string) {
		for _, cell := range cells {
			page.WriteString("| " + strings.ReplaceAll(cell, "|", `\|`) + " ")
		}
		page.WriteString("|\n")
	}
	writeTableHead := func(titles ...string) {
		page.WriteString("\n")
		writeRow(titles...)
		page.WriteString(strings.Repeat("|---", len(titles)) + "|\n")
	}
	formatCode := func(text string) string { return "`" + text + "`" }

	page.WriteString(referenceStart)
	for _, s := range scripts {
		writeRow(fmt.Sprintf("[%s](#%s)", formatCode(s.Name), s.Name), s.Summary)
	}
	for _, s := range scripts {
		fmt.Fprintf(&page, "\n## %s\n\n%s\n\n%s\n\n    redis-cli --eval lua/%s.lua %s\n\nCost: %s\n",
			s.Name, s.Summary, s.Description, s.Name, s.Example, s.Cost)
		writeTableHead("key", "holds")
		for _, key := range s.Keys {
			writeRow(key.Name, key.Description)
		}
		writeTableHead("operation", "what it does")
		for _, op := range slices.Concat(s.Operations, s.Clauses) {
			writeRow(formatCode(s.Usage(op)), strings.TrimSpace(op.Description+" "+op.Traits()))
		}
		writeTableHead("argument", "values", "per item", "meaning")
		for _, argument := range s.Arguments {
			each := ""
			if argument.Each {
				each = formatCode("EACH " + argument.Keyword)
			}
			writeRow(argument.Name, argument.Range(), each, argument.Description)
		}
		for _, reply := range s.Replies {
			writeTableHead("reply: "+reply.Name, "meaning")
			for _, field := range reply.Fields {
				writeRow(field.Name, field.Description)
			}
		}
	}
	return page.String()
}
