package main

import (
	"fmt"
	"io/fs"
	"regexp"
	"slices"
	"strings"

	"github.com/sluice/sluice/sha"
)

// parserModule has no source file: it is generated from the script's header.
const parserModule = "arguments"

var requirePathPattern = regexp.MustCompile(`(?m)^[^-\n]*\brequire\("([\w.]+)"\)`)

// A program is a script and the modules that it reaches, each after those that it requires.
type program struct {
	script  *sha.Script
	replies []*sha.Reply // also those that no operation names
	main    *module
	modules []*module
}

func loadProgram(sources fs.FS, name string) (*program, error) {
	text, err := fs.ReadFile(sources, name+".lua")
	if err != nil {
		return nil, err
	}
	p := &program{main: parseModule(name, string(text))}
	if err := p.loadImports(sources, p.main, nil); err != nil {
		return nil, err
	}
	var headers []string
	for _, m := range p.modules {
		headers = append(headers, m.header)
	}
	if p.script, p.replies, err = parseHeaders(name, append(headers, p.main.header)); err != nil {
		return nil, err
	}
	return p, p.addModule(sources, parseModule(parserModule, generateParser(p.script)), nil)
}

func (p *program) loadImports(sources fs.FS, importer *module, importers []string) error {
	for _, match := range requirePathPattern.FindAllStringSubmatch(importer.body, -1) {
		name := match[1]
		if slices.Contains(importers, name) {
			return fmt.Errorf("%s requires itself", name)
		}
		if name == parserModule || p.findModule(name) != nil {
			continue
		}
		text, err := fs.ReadFile(sources, strings.ReplaceAll(name, ".", "/")+".lua")
		if err == nil {
			err = p.addModule(sources, parseModule(name, string(text)), importers)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

func (p *program) addModule(sources fs.FS, m *module, importers []string) error {
	if err := p.loadImports(sources, m, append(importers, m.name)); err != nil {
		return err
	}
	p.modules = append(p.modules, m)
	return m.parseDeclarations()
}

func (p *program) findModule(name string) *module {
	for _, m := range p.modules {
		if m.name == name {
			return m
		}
	}
	return nil
}
