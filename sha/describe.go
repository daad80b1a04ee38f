package sha

import (
	"fmt"
	"slices"
	"strings"
)

// Usage returns an operation's signature, such as "TAKE <limit> <period_ms> [COST n]".
func (s *Script) Usage(op *Operation) string {
	words := []string{op.Name}
	for _, name := range op.Required {
		words = append(words, "<"+name+">")
	}
	for _, name := range op.Options {
		argument := s.Argument(name)
		value := ""
		switch argument.Kind {
		case Integer:
			value = " n"
			if strings.HasSuffix(name, "_ms") {
				value = " ms"
			}
		case Text:
			value = " text"
		case Choice:
			value = " " + argument.Range()
		case Keys:
			value = " n key..."
		case Clause:
			value = " ..."
		}
		words = append(words, "["+argument.Keyword+value+"]")
	}
	return strings.Join(words, " ")
}

// Range says in words which values an argument takes.
func (a *Argument) Range() string {
	switch a.Kind {
	case Integer:
		return fmt.Sprintf("%d to %d", a.Min, a.Max)
	case Text:
		return fmt.Sprintf("%d to %d bytes", a.Min, a.Max)
	case Keys:
		return fmt.Sprintf("%d to %d keys", a.Min, a.Max)
	case Choice:
		return strings.Join(a.Choices, "|")
	case Clause:
		return "may repeat"
	default:
		return "no value"
	}
}

// Traits says in words what an operation answers and whether it can be sent twice.
func (o *Operation) Traits() string {
	if o.Reply == "" {
		return ""
	}
	resend := "Not safe to resend"
	if o.ReadOnly {
		resend = "Writes nothing"
	} else if o.ResendSafe {
		resend = "Safe to resend"
	}
	return fmt.Sprintf("Reply: %s. %s. Items per call: at most %d.", o.Reply, resend, o.MaxItems)
}

// Describe returns the script's reference as plain text.
func (s *Script) Describe() string {
	var page strings.Builder
	writeEntry := func(title, text string) { page.WriteString(wrapText(title+": "+text, "  ", "      ")) }

	fmt.Fprintf(&page, "%s: %s\n", s.Name, s.Summary)
	for paragraph := range strings.SplitSeq(s.Description, "\n\n") {
		fmt.Fprintf(&page, "\n%s", wrapText(paragraph, "", ""))
	}
	fmt.Fprintf(&page, "\n  redis-cli --eval %s.lua %s\n\nKeys\n", s.Name, s.Example)
	for _, key := range s.Keys {
		writeEntry(key.Name, key.Description)
	}
	page.WriteString("\nOperations\n")
	for _, op := range slices.Concat(s.Operations, s.Clauses) {
		writeEntry(s.Usage(op), op.Description+" "+op.Traits())
	}
	page.WriteString("\nArguments\n")
	for _, argument := range s.Arguments {
		title := argument.Name + " (" + argument.Range()
		if argument.Each {
			title += "; EACH " + argument.Keyword
		}
		writeEntry(title+")", argument.Description)
	}
	for _, reply := range s.Replies {
		fmt.Fprintf(&page, "\nReply: %s\n", reply.Name)
		for _, field := range reply.Fields {
			writeEntry(field.Name, field.Description)
		}
	}
	fmt.Fprintf(&page, "\nCost\n%s", wrapText(s.Cost, "  ", "  "))
	return page.String()
}

func wrapText(text, firstIndent, indent string) string {
	const width = 120
	wrapped, line := "", firstIndent
	for word := range strings.FieldsSeq(text) {
		if line != indent && line != firstIndent && len(line)+len(word) > width {
			wrapped += strings.TrimRight(line, " ") + "\n"
			line = indent
		}
		line += word + " "
	}
	return wrapped + strings.TrimRight(line, " ") + "\n"
}
