package batch

import (
	"slices"

	"github.com/sluice/sluice/sha"
)

// Operation is one operation of a script, with what merging needs from the manifest.
type Operation struct {
	*sha.Operation
	Script *sha.Script

	sha1           []byte
	fieldCount     int
	isIntegerReply bool
	hasMoreKeys    bool
	hasRepeat      bool
}

// NewOperation reads the manifest's entry for an operation of script.
func NewOperation(script *sha.Script, operation *sha.Operation) *Operation {
	fields := script.Reply(operation.Reply).Fields
	hasOption := func(name string) bool { return script.KeysPerItem == 1 && slices.Contains(operation.Options, name) }
	return &Operation{
		Operation: operation, Script: script, sha1: []byte(script.SHA1), fieldCount: len(fields),
		isIntegerReply: !slices.ContainsFunc(fields, func(field sha.Field) bool { return field.Kind != sha.Integer }),
		hasMoreKeys:    hasOption("morekeys"),
		hasRepeat:      hasOption("repeat"),
	}
}

// An argumentRole says what merging may do with one position in a call's arguments.
type argumentRole struct {
	// eachKeyword is the keyword under which EACH gives the position a value per item, or "" if it cannot.
	eachKeyword string
	// isClauseStart marks the keyword of a clause. The EACH lists of the previous clause must precede it.
	isClauseStart bool
	// isVarying is set once two items of a group differ at the position.
	isVarying bool
}

// appendArgumentRoles parses the arguments of c as its script will, and appends a role for each to the empty list
// roles. It appends nothing if the call is malformed or already has several items.
func appendArgumentRoles(roles []argumentRole, c *call) []argumentRole {
	script := c.Operation.Script
	if script.KeysPerItem > 0 && len(c.keys) != script.KeysPerItem {
		return roles
	}
	appendValue := func(argument *sha.Argument) {
		var role argumentRole
		// WITHTIME reports one time for the whole call, so calls with different times must stay apart.
		if argument.Each && argument.Name != "now_ms" {
			role.eachKeyword = argument.Keyword
		}
		roles = append(roles, role)
	}
	appendRequired := func(operation *sha.Operation) {
		for _, name := range operation.Required {
			appendValue(script.Argument(name))
		}
	}
	roles = append(roles, argumentRole{})
	appendRequired(c.Operation.Operation)
	for len(roles) < len(c.args) {
		keyword, _ := c.args[len(roles)].(string)
		argument := script.Keyword(keyword)
		if argument == nil || argument.Kind == sha.Keys || argument.Name == "items" || argument.Name == "repeat" {
			return roles[:0]
		}
		roles = append(roles, argumentRole{isClauseStart: argument.Kind == sha.Clause})
		if argument.Kind == sha.Clause {
			appendRequired(script.Clause(argument.Keyword))
		} else if argument.Kind != sha.Flag && argument.Kind != sha.Trailer {
			appendValue(argument)
		}
	}
	if len(roles) > len(c.args) {
		return roles[:0]
	}
	return roles
}
