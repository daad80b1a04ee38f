package main

import (
	"fmt"
	"regexp"
	"slices"
	"strings"
)

var (
	headerPattern = regexp.MustCompile(`(?s)\A--\[\[\n(.*?)\]\]\n`)
	importPattern = regexp.MustCompile(`^ *local (\w+) = require\("([\w.]+)"\)\.(\w+)$`)
	localPattern  = regexp.MustCompile(`^ *local (?:function (\w+)|(\w+(?:, \w+)*))`)
	exportPattern = regexp.MustCompile(`(\w+) = \w+`)
	// A comment, a string or a field access is matched first, so that only variables reach the group.
	variablePattern = regexp.MustCompile(`--.*|"(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'|\.\.|[.:]\w+|(\w+)`)
)

// A module is one source file. A library module consists of top-level locals, and returns a table of some of them.
type module struct {
	name   string // as require takes it
	header string
	body   string // without the header
	// A script has neither of these.
	declarations []*declaration
	exports      []string
}

// A declaration is a top-level local, with the comment above it and the statements up to the next one.
type declaration struct {
	module *module
	names  []string
	lines  []string
}

func parseModule(name, text string) *module {
	m := &module{name: name, body: strings.TrimSpace(text)}
	if match := headerPattern.FindStringSubmatch(m.body); match != nil {
		m.header, m.body = match[1], strings.TrimSpace(m.body[len(match[0]):])
	}
	return m
}

// parseDeclarations splits a library module.
func (m *module) parseDeclarations() error {
	code, exports, found := strings.Cut(m.body, "\nreturn {")
	if !found {
		return fmt.Errorf("%s must end with `return { name = name, ... }`", m.name)
	}
	for _, match := range exportPattern.FindAllStringSubmatch(exports, -1) {
		m.exports = append(m.exports, match[1])
	}
	var comment []string
	for line := range strings.SplitSeq(code, "\n") {
		switch {
		case strings.HasPrefix(line, "--"):
			comment = append(comment, line)
			continue
		case strings.HasPrefix(line, "local "):
			m.declarations = append(m.declarations, &declaration{module: m, names: getLocalNames(line)})
		case line == "":
			comment = nil // it describes the module or a type
		}
		if count := len(m.declarations); count > 0 {
			last := m.declarations[count-1]
			last.lines = append(append(last.lines, comment...), line)
		}
		comment = nil
	}
	return nil
}

func getLocalNames(line string) []string {
	match := localPattern.FindStringSubmatch(line)
	if match == nil {
		return nil
	}
	return strings.Split(match[1]+match[2], ", ")
}

// findDeclaration returns nil if the module has no top-level local of that name.
func (m *module) findDeclaration(name string) *declaration {
	for _, d := range m.declarations {
		if slices.Contains(d.names, name) {
			return d
		}
	}
	return nil
}

// listDependencies returns the module's earlier declarations that d mentions, in source order.
func (d *declaration) listDependencies() []*declaration {
	mentioned := map[string]bool{}
	for _, match := range variablePattern.FindAllStringSubmatch(strings.Join(d.lines, "\n"), -1) {
		mentioned[match[1]] = true
	}
	var dependencies []*declaration
	for _, other := range d.module.declarations[:slices.Index(d.module.declarations, d)] {
		if slices.ContainsFunc(other.names, func(name string) bool { return mentioned[name] }) {
			dependencies = append(dependencies, other)
		}
	}
	return dependencies
}
