package scriptcmd

import (
	"fmt"
	"slices"
	"strconv"
	"strings"

	"github.com/sluice/sluice/cmd/scriptctl/internal/cli"
	"github.com/sluice/sluice/loader"
	"github.com/sluice/sluice/sha"
)

// A namedReply is a script's flat reply, cut into items and named from the manifest.
type namedReply struct {
	items    []namedValues
	trailers namedValues
}

type namedValues struct {
	names  []string
	values []any
}

func (n *namedValues) add(name string, value any) {
	n.names, n.values = append(n.names, name), append(n.values, value)
}

// A replyLayout is the dimensions of a reply, as the call's arguments determine them.
type replyLayout struct {
	items    int
	rules    int
	detail   bool
	trailers []string
}

// computeLayout reads arguments that the script has accepted. It follows the grammar, since a value may spell a keyword.
func (call invocation) computeLayout() replyLayout {
	dimensions := replyLayout{items: 1}
	if call.script.KeysPerItem > 0 {
		dimensions.items = len(call.keys) / call.script.KeysPerItem
	}
	for i := 1 + len(call.operation.Required); i < len(call.args); i++ {
		switch argument := call.script.Keyword(call.args[i]); {
		case argument == nil: // EACH
			i += 1 + dimensions.items
		case argument.Kind == sha.Trailer:
			dimensions.trailers = append(dimensions.trailers, strings.TrimPrefix(argument.Name, "with"))
		case argument.Kind == sha.Flag:
			dimensions.detail = dimensions.detail || argument.Name == "detail"
		case argument.Kind == sha.Clause:
			clause := slices.IndexFunc(call.script.Clauses, func(c *sha.Operation) bool { return c.Name == argument.Keyword })
			dimensions.rules++
			i += len(call.script.Clauses[clause].Required)
		default:
			if i++; argument.Name == "items" {
				dimensions.items, _ = strconv.Atoi(call.args[i])
			}
		}
	}
	return dimensions
}

func (call invocation) nameFields(reply loader.Reply) (named namedReply) {
	dimensions := call.computeLayout()
	var names []string
	for _, field := range call.script.Reply(call.operation.Reply).Fields {
		names = append(names, field.Name)
	}
	for rule := 1; dimensions.detail && rule <= dimensions.rules; rule++ {
		for _, field := range []string{"remaining", "wait_ms", "reset_ms"} {
			names = append(names, fmt.Sprintf("rule%d_%s", rule, field))
		}
	}
	if call.script.KeysPerItem < 0 { // the keys do not say how many items they make
		dimensions.items = (reply.Len() - len(dimensions.trailers)) / len(names)
	}
	width := (reply.Len() - len(dimensions.trailers)) / dimensions.items
	for len(names) < width {
		names = append(names, fmt.Sprintf("field%d", len(names)+1))
	}
	for item := range dimensions.items {
		var fields namedValues
		switch keys := len(call.keys) / dimensions.items; call.script.KeysPerItem {
		case 0:
			fields.add("item", item+1)
		case 1:
			fields.add("key", call.keys[item])
		default:
			fields.add("keys", call.keys[item*keys:][:keys])
		}
		for field := range width {
			fields.add(names[field], reply.Value(item*width+field))
		}
		named.items = append(named.items, fields)
	}
	for i, name := range dimensions.trailers {
		named.trailers.add(name, reply.Value(dimensions.items*width+i))
	}
	return named
}

func (a *app) printReply(call invocation, named namedReply) error {
	var rows [][]any
	var items []map[string]any
	var resultErr error
	for _, item := range named.items {
		if rows == nil {
			rows = append(rows, cli.ToArguments(item.names))
		}
		fields, cells := map[string]any{}, slices.Clone(item.values)
		for i, name := range item.names {
			if fields[name] = item.values[i]; name == "keys" {
				cells[i] = strings.Join(item.values[i].([]string), " ")
			}
		}
		rows, items = append(rows, cells), append(items, fields)
		if fields["remaining"] == int64(-1) {
			resultErr = fmt.Errorf("%w: %v", loader.ErrBadState, cells[0])
		} else if resultErr == nil && isRefusal(call, fields) {
			resultErr = cli.ErrRefused
		}
	}
	value := map[string]any{"script": call.script.Name, "operation": call.operation.Name, "items": items}
	for i, name := range named.trailers.names {
		value[name] = named.trailers.values[i]
		rows = append(rows, []any{}, []any{name, value[name]})
	}
	if err := a.Print(value, rows...); err != nil {
		return err
	}
	return resultErr
}

// successValues has, for each reply, the value of its first field that means success, or nil if it only reports. For a room's
// ticket, success is admission.
var successValues = map[string]any{
	"decision": int64(1), "verdict": int64(1), "standing": int64(1), "release": int64(1), "claim": "claimed",
	"ownership": int64(1), "tick": int64(1), "ticket": int64(1), "departure": int64(1),
	"usage": nil, "status": nil, "eviction": nil, "resized": nil,
	"balance": int64(1), "update": nil, "page": nil, "changes": nil, "size": nil, "ranking": nil, "precedence": nil,
}

func isRefusal(call invocation, fields map[string]any) bool {
	reply := call.script.Reply(call.operation.Reply)
	successValue := successValues[reply.Name]
	return successValue != nil && fields[reply.Fields[0].Name] != successValue
}
