package main

import (
	"fmt"
	"slices"
	"strings"

	"github.com/sluice/sluice/sha"
)

// A table of up to this many fields has 8 slots, which leaves one for the script's own use.
const presizedFieldCount = 7

const parserFormat = `local parse_value = require("lib.arguments").parse_value

--- Checks the keys and arguments against the header. Returns them by name, and an error reply if they are invalid.
local function parse_arguments(keys, argv)
  local operation, index, item_count, err = argv[1] == %q and argv[1] or string.upper(argv[1] or ""), 2, %s, nil
  local call = { operation = operation, %s }
%s  if not err and (%s) then
    err = string.format("%%s takes the keys (%s), for at most %%d item(s), and got %%d key(s)", operation, %s, #keys)
  end
%s  if argv[index] and not err then
    -- Returns an option's name, its kind, its bounds, and whether EACH applies to it.
    local function get_option(%s)
%s    end
    local parse_options = require("lib.arguments").parse_options
    index, err = parse_options(call, keys, argv, index, item_count, get_option)
%s    err = err or argv[index] and operation .. " has no option '" .. string.sub(argv[index], 1, 40) .. "'"
  end
  call.items = call.items or %s
  if err then
    local reply_bad_argument = require("lib.errors").reply_bad_argument
    return call, reply_bad_argument(err)
  end
  return call
end

return { parse_arguments = parse_arguments }
`

const clauseFormat = `    while not err and string.upper(argv[index] or "") == %[1]q%[2]s do
      local clause = { operation = %[1]q, %[5]s }
      call.%[3]s = call.%[3]s or {}
      call.%[3]s[#call.%[3]s + 1] = clause
%[4]s      if argv[index] and not err then
        index, err = parse_options(clause, keys, argv, index, call.items or item_count, get_option)
        call.has_lists = call.has_lists or clause.has_lists
      end
      if argv[index] and not err then
        index, err = parse_options(call, keys, argv, index, item_count, get_option)
      end
    end
`

// generateParser returns the Lua module that parses a script's arguments. It consists of comparisons, because a
// script would build a lookup table again on every call.
func generateParser(script *sha.Script) string {
	var keyNames []string
	for _, key := range script.Keys {
		keyNames = append(keyNames, key.Name)
	}
	maxItems := fmt.Sprint(script.Operations[0].MaxItems)
	if condition := formatCondition(script.Operations, func(op *sha.Operation) bool { return op.MaxItems == 1 }); condition != "false" {
		maxItems = fmt.Sprintf("(%s and 1 or %d)", condition, slices.MaxFunc(script.Operations, compareMaxItems).MaxItems)
	}
	itemCount, finalItemCount, badKeys := "1", "1", "#keys < 1"
	switch perItem := script.KeysPerItem; {
	case perItem == 0:
		badKeys = fmt.Sprintf("#keys ~= %d", len(script.Keys))
	case perItem == 1:
		itemCount, finalItemCount, badKeys = "#keys", "#keys", "item_count < 1 or item_count > "+maxItems
	case perItem > 1:
		itemCount, finalItemCount = fmt.Sprintf("#keys / %d", perItem), "item_count"
		badKeys = "item_count < 1 or item_count % 1 ~= 0 or item_count > " + maxItems
	}
	optionParameters := "keyword"
	if script.Clauses != nil {
		optionParameters += ", context"
	}
	return fmt.Sprintf(parserFormat, script.Operations[0].Name, itemCount, formatFields(script.Operations[0], "items"), formatOperations(script),
		badKeys, strings.Join(keyNames, ", "), maxItems, formatFlags(script), optionParameters, formatOptions(script), formatClauses(script), finalItemCount)
}

func compareMaxItems(a, b *sha.Operation) int { return a.MaxItems - b.MaxItems }

// formatFields names the likely fields in a table's constructor, so that the table is not rehashed as it fills.
func formatFields(op *sha.Operation, first ...string) string {
	var fields []string
	for _, name := range slices.Concat(first, op.Required, op.Options) {
		if field := name + " = nil"; len(fields) < presizedFieldCount-1 && !slices.Contains(fields, field) {
			fields = append(fields, field)
		}
	}
	return strings.Join(fields, ", ")
}

// formatOperations returns one branch for each list of required arguments.
func formatOperations(script *sha.Script) string {
	var code strings.Builder
	var names []string
	keyword := "if"
	for index, op := range script.Operations {
		names = append(names, op.Name)
		isAlike := func(other *sha.Operation) bool { return slices.Equal(other.Required, op.Required) }
		if len(op.Required) == 0 || slices.IndexFunc(script.Operations, isAlike) < index {
			continue
		}
		fmt.Fprintf(&code, "  %s %s then\n", keyword, joinComparisons(script.Operations, isAlike, "operation == %q", " or "))
		for position, name := range op.Required {
			fmt.Fprintf(&code, "    call.%s, err = %s\n", name, formatParseCall(script.Argument(name), fmt.Sprint(position+2)))
		}
		fmt.Fprintf(&code, "    index = %d\n", len(op.Required)+2)
		keyword = "elseif"
	}
	isUnknown := joinComparisons(script.Operations, func(op *sha.Operation) bool { return len(op.Required) == 0 }, "operation ~= %q", " and ")
	if isUnknown == "" {
		code.WriteString("  else\n")
	} else {
		fmt.Fprintf(&code, "  %s %s then\n", keyword, isUnknown)
	}
	fmt.Fprintf(&code, "    err = \"the operation must be %s, not '\" .. string.sub(argv[1] or \"\", 1, 40) .. \"'\"\n  end\n", strings.Join(names, "|"))
	return code.String()
}

func formatParseCall(argument *sha.Argument, index string) string {
	return fmt.Sprintf("parse_value(argv[%s], err, %q, %s)", index, argument.Name, formatKind(argument))
}

func formatKind(argument *sha.Argument) string {
	switch argument.Kind {
	case sha.Choice:
		return fmt.Sprintf("%q, %q, nil", argument.Kind, argument.Range())
	case sha.Flag, sha.Trailer:
		return fmt.Sprintf("%q", sha.Flag)
	}
	return fmt.Sprintf("%q, %d, %d", argument.Kind, argument.Min, argument.Max)
}

// formatFlags returns code that reads the first operation's flags where they stand in the header's order and letter
// case. A call that has no other option then never defines the general parser.
func formatFlags(script *sha.Script) string {
	var code strings.Builder
	for _, name := range script.Operations[0].Options {
		if argument := script.Argument(name); argument.Kind == sha.Flag || argument.Kind == sha.Trailer {
			condition := formatCondition(script.Operations, func(op *sha.Operation) bool { return slices.Contains(op.Options, name) })
			condition = strings.TrimSuffix(fmt.Sprintf("argv[index] == %q and %s", argument.Keyword, condition), " and true")
			fmt.Fprintf(&code, "  if %s then call.%s, index = true, index + 1 end\n", condition, name)
		}
	}
	return code.String()
}

// formatOptions returns the body of get_option. A required argument appears there only if EACH applies to it.
func formatOptions(script *sha.Script) string {
	var code strings.Builder
	contexts := slices.Concat(script.Operations, script.Clauses)
	isRequired := func(argument *sha.Argument) bool {
		return slices.ContainsFunc(contexts, func(op *sha.Operation) bool { return slices.Contains(op.Required, argument.Name) })
	}
	arguments := slices.Concat(
		slices.DeleteFunc(slices.Clone(script.Arguments), isRequired),
		slices.DeleteFunc(slices.Clone(script.Arguments), func(a *sha.Argument) bool { return !isRequired(a) }))
	for _, argument := range arguments {
		condition := formatCondition(contexts, func(op *sha.Operation) bool {
			return slices.Contains(op.Options, argument.Name) || argument.Each && slices.Contains(op.Required, argument.Name)
		})
		if condition == "false" || argument.Kind == sha.Clause {
			continue
		}
		if script.Clauses != nil {
			condition = strings.ReplaceAll(condition, "operation", "context")
		}
		values := formatKind(argument)
		if argument.Each {
			values += ", true"
		}
		condition = strings.TrimSuffix(fmt.Sprintf("keyword == %q and %s", argument.Keyword, condition), " and true")
		fmt.Fprintf(&code, "      if %s then return %q, %s end\n", condition, argument.Name, values)
	}
	return code.String()
}

func formatClauses(script *sha.Script) string {
	var code strings.Builder
	for _, clause := range script.Clauses {
		name := script.Keyword(clause.Name).Name
		var required strings.Builder
		for position, argument := range clause.Required {
			fmt.Fprintf(&required, "      clause.%s, err = %s\n", argument, formatParseCall(script.Argument(argument), fmt.Sprint("index + ", position+1)))
		}
		fmt.Fprintf(&required, "      index = index + %d\n", len(clause.Required)+1)
		condition := " and " + formatCondition(script.Operations, func(op *sha.Operation) bool { return slices.Contains(op.Options, name) })
		fmt.Fprintf(&code, clauseFormat, clause.Name, strings.TrimSuffix(condition, " and true"), name, required.String(), formatFields(clause))
	}
	return code.String()
}

// formatCondition returns the shortest Lua expression that is true for the operations that match.
func formatCondition(operations []*sha.Operation, matches func(*sha.Operation) bool) string {
	included := joinComparisons(operations, matches, "operation == %q", " or ")
	excluded := joinComparisons(operations, func(op *sha.Operation) bool { return !matches(op) }, "operation ~= %q", " and ")
	switch {
	case included == "":
		return "false"
	case excluded == "":
		return "true"
	case len(excluded) < len(included):
		return excluded
	case strings.Contains(included, " or "):
		return "(" + included + ")"
	}
	return included
}

func joinComparisons(operations []*sha.Operation, matches func(*sha.Operation) bool, format, operator string) string {
	var comparisons []string
	for _, op := range operations {
		if matches(op) {
			comparisons = append(comparisons, fmt.Sprintf(format, op.Name))
		}
	}
	return strings.Join(comparisons, operator)
}
