package batch

import (
	"context"

	"github.com/redis/go-redis/v9"
)

// Without NoRetry, go-redis resends a command whose reply was lost, and so runs it twice.
type (
	integersCommand struct{ *redis.IntSliceCmd }
	valuesCommand   struct{ *redis.SliceCmd }
)

func (integersCommand) NoRetry() bool { return true }
func (valuesCommand) NoRetry() bool   { return true }

// commandBuffer holds the hook and the arguments of a short command in one allocation. It is never reused, because
// a go-redis hook may retain the command.
type commandBuffer struct {
	hook  preWriteHook
	words [12]any
}

// buildCommand sets g.command to the one EVALSHA that stands for all of the group's calls.
func (g *group) buildCommand(trip *roundTrip) {
	first, declared := g.items[0].first, g.items
	operation := first.Operation
	if g.isCrossSlot || operation.Script.KeysPerItem == 0 {
		declared = g.items[:1]
	}
	buffer := &commandBuffer{hook: preWriteHook{trip, operation}}
	words := buffer.words[:0]
	if len(g.items) > 1 {
		words = make([]any, 0, g.estimateWordCount())
	}
	words = appendKeys(append(words, "evalsha", &buffer.hook, len(declared)*len(first.keys)), declared)
	if len(g.items) == 1 && !g.hasRepeat {
		words = append(words, first.args...)
	} else {
		words = g.appendMergedArguments(words)
	}
	if operation.isIntegerReply {
		g.command = integersCommand{redis.NewIntSliceCmd(context.Background(), words...)}
	} else {
		g.command = valuesCommand{redis.NewSliceCmd(context.Background(), words...)}
	}
}

func (g *group) estimateWordCount() int {
	const keywordCount = 8
	listCount := len(g.items[0].first.keys)
	if g.hasRepeat {
		listCount++
	}
	for _, role := range g.roles {
		if role.isVarying {
			listCount++
		}
	}
	return keywordCount + len(g.roles) + listCount*(len(g.items)+2)
}

func appendKeys(words []any, items []item) []any {
	for _, item := range items {
		for _, key := range item.first.keys {
			words = append(words, key)
		}
	}
	return words
}

// appendMergedArguments appends the first item's arguments, and an EACH list for each one in which the items differ.
func (g *group) appendMergedArguments(words []any) []any {
	first := g.items[0].first
	optionsIndex := 1 + len(first.Operation.Required)
	words = append(words, first.args[:optionsIndex]...)
	// These scripts cannot derive the item count from the keys, or would read two calls that lack keys as one.
	if first.Operation.Script.KeysPerItem <= 0 {
		words = append(words, "ITEMS", len(g.items))
	}
	if g.isCrossSlot {
		words = appendKeys(append(words, "MOREKEYS", len(g.items)-1), g.items[1:])
	}
	if g.hasRepeat && len(g.items) == 1 {
		words = append(words, "REPEAT", g.callCount)
	} else if g.hasRepeat {
		words = append(words, "EACH", "REPEAT")
		for _, item := range g.items {
			words = append(words, item.callCount)
		}
	}
	clauseIndex := 0
	for index := optionsIndex; index < len(first.args); index++ {
		if g.roles[index].isClauseStart {
			words, clauseIndex = g.appendEachLists(words, clauseIndex, index), index
		}
		words = append(words, first.args[index])
	}
	return g.appendEachLists(words, clauseIndex, len(first.args))
}

func (g *group) appendEachLists(words []any, startIndex, endIndex int) []any {
	for index := startIndex; index < endIndex; index++ {
		if role := g.roles[index]; role.isVarying {
			words = append(words, "EACH", role.eachKeyword)
			for _, item := range g.items {
				words = append(words, item.first.args[index])
			}
		}
	}
	return words
}
