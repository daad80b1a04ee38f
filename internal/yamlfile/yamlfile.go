// Package yamlfile decodes YAML files strictly, and reports each error with its file and line.
//
// The YAML parser accepts a byte order mark, UTF-16 and CRLF line endings. Only scriptctl may import this package:
// the library links no YAML parser.
package yamlfile

import (
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strings"
	"unicode/utf8"

	"go.yaml.in/yaml/v4"
)

// File is a parsed file that contains one YAML mapping.
type File struct {
	// Name is the path that errors start with.
	Name string
	root *yaml.Node
}

// Parse checks the syntax of data, which is the content of the file called name.
func Parse(name string, data []byte) (*File, error) {
	file := &File{Name: name}
	var documents []yaml.Node
	if err := yaml.Load(data, &documents, yaml.WithAllDocuments()); err != nil {
		return nil, fmt.Errorf("%w%s", file.convertError(err), quoteErrorLine(data, err))
	}
	for _, document := range documents {
		switch root := document.Content[0]; {
		case root.ShortTag() == "!!null": // a trailing "---", or only comments
		case file.root != nil:
			return nil, file.Errorf(root.Line, "a second YAML document starts here: put each in a file of its own")
		case root.Kind != yaml.MappingNode:
			return nil, file.Errorf(root.Line, "expected a mapping of keys to values")
		default:
			file.root = root
		}
	}
	if file.root == nil {
		return nil, file.Errorf(0, "the file is empty")
	}
	// Each Located starts a new decoder, which resets the parser's checks for cyclic and excessive aliases.
	// So those checks run once here, over the whole document.
	if err := file.root.Load(new(any)); err != nil {
		return nil, file.convertError(err)
	}
	return file, nil
}

// HasKey reports whether the top-level mapping has key.
func (f *File) HasKey(key string) bool {
	for pair := range slices.Chunk(f.root.Content, 2) {
		if pair[0].Value == key {
			return true
		}
	}
	return false
}

// Decode stores the document in out. A key that out has no field for is an error.
func (f *File) Decode(out any) error {
	return f.convertError(f.root.Load(out, yaml.WithKnownFields()))
}

// Errorf returns an error that starts with "name:line: ", or with "name: " if line is 0.
func (f *File) Errorf(line int, format string, args ...any) error {
	return fmt.Errorf("%s: %w", FormatPosition(f.Name, line), fmt.Errorf(format, args...))
}

// FormatPosition returns "name:line", or name if line is 0.
func FormatPosition(name string, line int) string {
	if line == 0 {
		return name
	}
	return fmt.Sprintf("%s:%d", name, line)
}

// Located is a decoded value and its line, for validation after Decode. Line is 0 if the value is absent or null.
type Located[T any] struct {
	Value T
	Line  int
}

// UnmarshalYAML implements yaml.Unmarshaler.
func (l *Located[T]) UnmarshalYAML(node *yaml.Node) error {
	l.Line = node.Line
	return node.Load(&l.Value, yaml.WithKnownFields())
}

// convertError returns one error for each line that the parser reports.
func (f *File) convertError(err error) error {
	if list, ok := errors.AsType[*yaml.LoadErrors](err); ok {
		converted := make([]error, len(list.Errors))
		for i, item := range list.Errors {
			converted[i] = f.convertError(item)
		}
		return errors.Join(converted...)
	}
	if item, ok := errors.AsType[*yaml.LoadError](err); ok {
		return f.Errorf(item.Mark.Line, "%s", rewriteMessage(item.Message))
	}
	if err != nil {
		return f.Errorf(0, "%w", err)
	}
	return nil
}

// quoteErrorLine returns the start of the line of a syntax error, with tabs and no-break spaces made visible.
func quoteErrorLine(data []byte, err error) string {
	lines := strings.Split(string(data), "\n")
	syntaxErr, ok := errors.AsType[*yaml.LoadError](err)
	if !ok || !utf8.Valid(data) || syntaxErr.Mark.Line < 1 || syntaxErr.Mark.Line > len(lines) {
		return ""
	}
	return fmt.Sprintf(", in %.60q", strings.TrimSuffix(lines[syntaxErr.Mark.Line-1], "\r"))
}

var (
	unknownKeyPattern = regexp.MustCompile(`(?s)^field (.*) not found in type `)
	wrongTypePattern  = regexp.MustCompile("(?s)^cannot construct !!(\\w+)(?: `(.*)`)? into (.*)$")
)

// rewriteMessage replaces the names of Go types, which mean nothing to the author of a file.
func rewriteMessage(message string) string {
	if match := unknownKeyPattern.FindStringSubmatch(message); match != nil {
		return fmt.Sprintf("unknown key %q", match[1])
	}
	match := wrongTypePattern.FindStringSubmatch(message)
	if match == nil {
		return message
	}
	actual := map[string]string{"seq": "a list", "map": "a mapping"}[match[1]]
	if actual == "" {
		actual = fmt.Sprintf("%q", match[2])
	}
	return fmt.Sprintf("expected %s, not %s", describeType(match[3]), actual)
}

func describeType(goType string) string {
	switch {
	case goType == "string":
		return "a string"
	case goType == "bool":
		return "true or false"
	case goType == "time.Duration":
		return "a duration such as 30s"
	case goType == "uint32":
		return "an integer from 0 to 4294967295"
	case goType == "int", goType == "int64":
		return "an integer"
	case goType == "float64":
		return "a number"
	case strings.HasPrefix(goType, "[]"):
		return "a list"
	}
	return "a mapping"
}
