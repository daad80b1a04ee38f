package main

import (
	"fmt"
	"regexp"
	"slices"
	"strings"
)

// Redis executes each definition that a call reaches, on every call. So a shipped script has no modules: an import is
// replaced, where it stands, by the one declaration that it names and by the dependencies that are not in scope yet.

const (
	indentWidth  = 2
	scriptFormat = "-- Code generated from lua/src/%s.lua. DO NOT EDIT. Sluice, under the MIT licence.\n--[=[\n%s]=]\n\n%s\n"
)

var (
	parameterPattern  = regexp.MustCompile(`function ?[\w.]*\(([\w, ]+)|^ *for ([\w, ]+?) (?:=|in) `)
	annotationPattern = regexp.MustCompile(`^ *(---@|-- luacheck:)`)
	blankLinesPattern = regexp.MustCompile(`\n\n+( *(?:end|else)\b)|(\n\n)\n+`)
)

// A binding is a local variable in scope. Sources are formatted by StyLua, so indentation shows where a scope ends.
type binding struct {
	name        string
	indent      int
	declaration *declaration // nil unless the variable was inlined
}

type inliner struct {
	program *program
	scope   []binding
	output  strings.Builder
}

// renderScript returns the self-contained script.
func (p *program) renderScript() (string, error) {
	in := inliner{program: p}
	if err := in.writeLines(strings.Split(p.main.body, "\n"), 0); err != nil {
		return "", err
	}
	code := blankLinesPattern.ReplaceAllStringFunc(strings.TrimSpace(in.output.String()), func(match string) string {
		if closing := strings.TrimLeft(match, "\n"); closing != "" {
			return "\n" + closing
		}
		return "\n\n"
	})
	return fmt.Sprintf(scriptFormat, p.script.Name, p.script.Describe(), code), nil
}

func (in *inliner) writeLines(lines []string, baseIndent int) error {
	for _, line := range lines {
		if line == "" {
			in.output.WriteString("\n")
			continue
		}
		indent := baseIndent + len(line) - len(strings.TrimLeft(line, " "))
		in.scope = slices.DeleteFunc(in.scope, func(b binding) bool { return b.indent > indent })
		switch {
		case annotationPattern.MatchString(line):
		case requirePathPattern.MatchString(line):
			if err := in.writeImport(line, indent); err != nil {
				return err
			}
		default:
			in.bindVariables(line, indent)
			in.output.WriteString(strings.Repeat(" ", baseIndent) + strings.Replace(line, "--- ", "-- ", 1) + "\n")
		}
	}
	return nil
}

func (in *inliner) bindVariables(line string, indent int) {
	for _, name := range getLocalNames(line) {
		in.scope = append(in.scope, binding{name: name, indent: indent})
	}
	if match := parameterPattern.FindStringSubmatch(line); match != nil {
		for name := range strings.SplitSeq(match[1]+match[2], ", ") {
			in.scope = append(in.scope, binding{name: name, indent: indent + indentWidth})
		}
	}
}

func (in *inliner) writeImport(line string, indent int) error {
	match := importPattern.FindStringSubmatch(line)
	if match == nil || match[1] != match[3] {
		return fmt.Errorf("an import must have the form `local name = require(\"module\").name`, not `%s`", strings.TrimSpace(line))
	}
	m := in.program.findModule(match[2])
	d := m.findDeclaration(match[3])
	if d == nil || !slices.Contains(m.exports, match[3]) {
		return fmt.Errorf("%s does not export %s", m.name, match[3])
	}
	return in.writeDeclaration(d, indent)
}

func (in *inliner) writeDeclaration(d *declaration, indent int) error {
	if index := slices.IndexFunc(d.lines, func(line string) bool { return strings.HasPrefix(line, "local ") }); requirePathPattern.MatchString(d.lines[index]) {
		return in.writeImport(d.lines[index], indent)
	}
	for _, b := range slices.Backward(in.scope) {
		if b.declaration == d {
			return nil
		}
		if slices.Contains(d.names, b.name) {
			return fmt.Errorf("%s of %s has the name of another local variable in scope", b.name, d.module.name)
		}
	}
	for _, dependency := range d.listDependencies() {
		if err := in.writeDeclaration(dependency, indent); err != nil {
			return err
		}
	}
	if err := in.writeLines(d.lines, indent); err != nil {
		return err
	}
	// The declaration's own inner variables are out of scope now.
	in.scope = slices.DeleteFunc(in.scope, func(b binding) bool { return b.indent > indent })
	for _, name := range d.names {
		in.scope = append(in.scope, binding{name, indent, d})
	}
	return nil
}
