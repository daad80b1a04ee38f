package main

import (
	"fmt"
	"go/format"
	"maps"
	"slices"
	"strings"
)

const fieldsStart = `// Code generated from lua/src. DO NOT EDIT.

// Package field has the index of each field of each reply that a script's header declares.
package field

const (
`

// renderFields returns the Go source that names the fields of all replies.
func renderFields(programs []*program) (string, error) {
	indexes := map[string]int{}
	for _, p := range programs {
		for _, reply := range p.replies {
			for index, field := range reply.Fields {
				name := formatGoName(reply.Name + "_" + field.Name)
				if other, exists := indexes[name]; exists && other != index {
					return "", fmt.Errorf("%s has the indexes %d and %d in two scripts: rename one @reply", name, other, index)
				}
				indexes[name] = index
			}
			count := formatGoName(reply.Name + "_field_count")
			indexes[count] = max(indexes[count], len(reply.Fields))
		}
	}
	var code strings.Builder
	for _, name := range slices.Sorted(maps.Keys(indexes)) {
		fmt.Fprintf(&code, "%s = %d\n", name, indexes[name])
	}
	source, err := format.Source([]byte(fieldsStart + code.String() + ")\n"))
	return string(source), err
}

func formatGoName(snakeCase string) string {
	var name strings.Builder
	for word := range strings.SplitSeq(snakeCase, "_") {
		name.WriteString(strings.ToUpper(word[:1]) + word[1:])
	}
	return name.String()
}
