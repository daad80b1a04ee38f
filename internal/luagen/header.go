package main

import (
	"errors"
	"fmt"
	"maps"
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/sluice/sluice/sha"
)

// The tags of a header are described in docs/contributing.md.
var (
	argumentPattern  = regexp.MustCompile(`^(\w+) (?:(text |keys )?(-?\d+)\.\.(\d+)|([A-Z_]+(?:\|[A-Z_]+)+)|(flag|trailer|clause))( each)?$`)
	operationPattern = regexp.MustCompile(`^([A-Z]+)(.*?)(?: -> (\w+) \((.*)\))?$`)
)

// A tag is one `@name head: text` entry, with its indented continuation lines.
type tag struct{ name, head, text string }

// header gathers the tags of a script and its modules. A later tag replaces an earlier one of the same name.
type header struct {
	script     *sha.Script
	items      int
	defines    map[string]string
	arguments  map[string]*sha.Argument
	replies    map[string]*sha.Reply
	lastReply  *sha.Reply
	operations []tag
}

func parseHeaders(name string, texts []string) (*sha.Script, []*sha.Reply, error) {
	h := header{
		script:    &sha.Script{Name: name},
		defines:   map[string]string{},
		arguments: map[string]*sha.Argument{},
		replies:   map[string]*sha.Reply{},
	}
	for _, text := range texts {
		prose, tags := splitHeader(text)
		h.script.Summary, h.script.Description, _ = strings.Cut(prose, "\n\n")
		for _, t := range tags {
			if err := h.addTag(t); err != nil {
				return nil, nil, fmt.Errorf("@%s %s: %w", t.name, t.head, err)
			}
		}
	}
	for _, t := range h.operations {
		if err := h.resolveOperation(t); err != nil {
			return nil, nil, fmt.Errorf("@%s %s: %w", t.name, t.head, err)
		}
	}
	s := h.script
	if s.Description == "" || s.Example == "" || s.Cost == "" || h.items == 0 || s.Keys == nil || s.Operations == nil {
		return nil, nil, errors.New("a header needs a summary, a description, @example, @cost, @items, a key and an @op")
	}
	return s, slices.Collect(maps.Values(h.replies)), nil
}

func splitHeader(text string) (prose string, tags []tag) {
	parts := strings.Split("\n"+text, "\n@")
	for _, part := range parts[1:] {
		name, rest, _ := strings.Cut(strings.Join(strings.Fields(part), " "), " ")
		head, description, _ := strings.Cut(rest, ": ")
		if name == "cost" || name == "example" {
			head, description = "", rest
		}
		tags = append(tags, tag{name, head, description})
	}
	return strings.TrimSpace(parts[0]), tags
}

func (h *header) addTag(t tag) (err error) {
	first, rest, _ := strings.Cut(t.head, " ")
	switch t.name {
	case "example":
		h.script.Example = t.text
	case "cost":
		h.script.Cost = t.text
	case "items":
		h.items, err = strconv.Atoi(t.head)
	case "define":
		h.defines[first] = rest
	case "key", "sharedkey":
		h.script.Keys = append(h.script.Keys, sha.Key{Name: t.head, Description: t.text})
		if strings.HasSuffix(t.head, "...") || h.script.KeysPerItem < 0 {
			h.script.KeysPerItem = -1
		} else if t.name == "key" {
			h.script.KeysPerItem++
		}
	case "arg":
		h.arguments[first], err = parseArgument(t)
	case "reply":
		h.lastReply = &sha.Reply{Name: t.head}
		h.replies[t.head] = h.lastReply
	case "field":
		kind := sha.Integer
		if rest != "" {
			kind = sha.Kind(rest)
		}
		if h.lastReply == nil || !slices.Contains([]sha.Kind{sha.Integer, sha.Text, sha.List}, kind) {
			return errors.New("a field follows a @reply, and is an integer, a text or a list")
		}
		h.lastReply.Fields = append(h.lastReply.Fields, sha.Field{Name: first, Kind: kind, Description: t.text})
	case "op", "clause", "drop":
		h.operations = slices.DeleteFunc(h.operations, func(old tag) bool { return strings.Fields(old.head)[0] == first })
		if t.name != "drop" {
			h.operations = append(h.operations, t)
		}
	default:
		return errors.New("unknown tag")
	}
	return err
}

func parseArgument(t tag) (*sha.Argument, error) {
	match := argumentPattern.FindStringSubmatch(t.head)
	if match == nil {
		return nil, errors.New("expected `name 1..9`, `name text 1..9`, `name A|B`, or `name flag`, then perhaps `each`")
	}
	argument := &sha.Argument{
		Name:        match[1],
		Keyword:     strings.ToUpper(strings.TrimSuffix(match[1], "_ms")),
		Kind:        sha.Kind(match[6]),
		Each:        match[7] != "",
		Description: t.text,
	}
	switch {
	case match[5] != "":
		argument.Kind, argument.Choices = sha.Choice, strings.Split(match[5], "|")
	case match[4] != "":
		argument.Kind = sha.Integer
		if match[2] != "" {
			argument.Kind = sha.Kind(strings.TrimSpace(match[2]))
		}
		_, err := fmt.Sscan(match[3]+" "+match[4], &argument.Min, &argument.Max)
		return argument, err
	}
	return argument, nil
}

// resolveOperation adds an operation or clause to the script, with the arguments and the reply that it names.
func (h *header) resolveOperation(t tag) error {
	match := operationPattern.FindStringSubmatch(t.head)
	if match == nil || (match[3] == "") != (t.name == "clause") {
		return errors.New("expected `NAME required [OPTION] -> reply (traits)`; a clause ends before the arrow")
	}
	op := &sha.Operation{Name: match[1], Description: t.text, Reply: match[3], Required: []string{}, Options: []string{}}
	if err := h.addArguments(op, match[2]); err != nil {
		return err
	}
	if t.name == "clause" {
		h.script.Clauses = append(h.script.Clauses, op)
		return nil
	}
	op.MaxItems, op.Function = h.items, "sluice_"+h.script.Name+"_"+strings.ToLower(op.Name)
	for trait := range strings.FieldsSeq(match[4]) {
		switch trait {
		case "readonly":
			op.ReadOnly, op.ResendSafe = true, true
		case "resend":
			op.ResendSafe = true
		case "urgent":
			op.Urgent = true
		case "frees":
			op.Frees = true
		case "alone":
			op.MaxItems = 1
		default:
			return fmt.Errorf("unknown trait %s", trait)
		}
	}
	if h.replies[op.Reply] == nil {
		return fmt.Errorf("no @reply %s", op.Reply)
	}
	if h.script.Reply(op.Reply) == nil {
		h.script.Replies = append(h.script.Replies, h.replies[op.Reply])
	}
	h.script.Operations = append(h.script.Operations, op)
	return nil
}

func (h *header) addArguments(op *sha.Operation, signature string) error {
	for word := range strings.FieldsSeq(signature) {
		if expansion, defined := h.defines[strings.TrimPrefix(word, "$")]; defined && word[0] == '$' {
			if err := h.addArguments(op, expansion); err != nil {
				return err
			}
			continue
		}
		argument := h.findArgument(word)
		if argument == nil {
			return fmt.Errorf("no @arg or @define for %s", word)
		}
		if word == argument.Name {
			op.Required = append(op.Required, argument.Name)
		} else {
			op.Options = append(op.Options, argument.Name)
		}
		if h.script.Argument(argument.Name) == nil {
			h.script.Arguments = append(h.script.Arguments, argument)
		}
	}
	return nil
}

// findArgument finds what a signature calls `name` or `[KEYWORD]`.
func (h *header) findArgument(word string) *sha.Argument {
	for _, name := range slices.Sorted(maps.Keys(h.arguments)) {
		if argument := h.arguments[name]; word == name || word == "["+argument.Keyword+"]" {
			return argument
		}
	}
	return nil
}
