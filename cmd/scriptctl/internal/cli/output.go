package cli

import (
	"encoding/json"
	"fmt"
	"io"
	"regexp"
	"strconv"
	"strings"
	"text/tabwriter"
)

// Print writes value as JSON if that was asked for, and else the rows as a table.
func (a *App) Print(value any, rows ...[]any) error {
	if a.JSON {
		return a.PrintJSON(value, "  ")
	}
	table := tabwriter.NewWriter(a.Stdout, 0, 0, 2, ' ', 0)
	for _, row := range rows {
		cells := make([]string, len(row))
		for i, cell := range row {
			cells[i] = QuoteUnprintable(fmt.Sprint(cell))
		}
		fmt.Fprintln(table, strings.Join(cells, "\t"))
	}
	return table.Flush()
}

// JSON allows these control characters in a string, and some terminals interpret them.
var upperControlPattern = regexp.MustCompile(`[\x7f-\x9f]`)

// PrintJSON writes one line if indent is empty.
func (a *App) PrintJSON(value any, indent string) error {
	var text strings.Builder
	encoder := json.NewEncoder(&text)
	encoder.SetIndent("", indent)
	encoder.SetEscapeHTML(false)
	if err := encoder.Encode(value); err != nil {
		return err
	}
	_, err := io.WriteString(a.Stdout, upperControlPattern.ReplaceAllStringFunc(text.String(), func(control string) string {
		return fmt.Sprintf(`\u%04x`, []rune(control)[0])
	}))
	return err
}

// QuoteUnprintable quotes text that has control characters or invalid UTF-8.
func QuoteUnprintable(text string) string {
	if quoted := strconv.QuoteToGraphic(text); strings.NewReplacer(`\"`, `"`, `\\`, `\`).Replace(quoted) != `"`+text+`"` {
		return quoted
	}
	return text
}

// PrintNote writes a message to standard error, unless --json is set.
func (a *App) PrintNote(format string, values ...any) {
	if !a.JSON {
		fmt.Fprintln(a.Stderr, QuoteUnprintable(fmt.Sprintf(format, values...)))
	}
}
