package requestlog

import (
	"bufio"
	"bytes"
	"compress/gzip"
	"errors"
	"fmt"
	"io"
	"iter"
	"strings"

	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
)

const (
	sampleSize  = 64 << 10
	maxLineSize = 1 << 20
)

// openText returns file as UTF-8 with LF line endings, and a copy of up to sampleSize of its first bytes.
func openText(file io.Reader) (text *bufio.Reader, sample []byte, err error) {
	raw := bufio.NewReaderSize(file, sampleSize)
	if magic, _ := raw.Peek(2); string(magic) != "\x1f\x8b" {
		file = raw
	} else if file, err = gzip.NewReader(raw); err != nil {
		return nil, nil, err
	}
	text = bufio.NewReaderSize(&newlineReader{source: transform.NewReader(file, unicode.BOMOverride(transform.Nop))}, sampleSize)
	if sample, err = text.Peek(sampleSize); err != nil && !errors.Is(err, io.EOF) {
		return nil, nil, err
	}
	if bytes.IndexByte(sample, 0) >= 0 {
		return nil, nil, errors.New("the file is not text: save it as UTF-8, uncompressed or compressed with gzip")
	}
	return text, bytes.Clone(sample), nil
}

// A newlineReader converts CRLF and CR to LF. It also bounds the line length, which encoding/csv does not.
type newlineReader struct {
	source     io.Reader
	isAfterCR  bool
	lineLength int
}

func (r *newlineReader) Read(buffer []byte) (int, error) {
	count, err := r.source.Read(buffer)
	chunk := buffer[:count]
	if r.isAfterCR || bytes.IndexByte(chunk, '\r') >= 0 {
		chunk = buffer[:0]
		for _, character := range buffer[:count] {
			if character == '\r' {
				chunk = append(chunk, '\n')
			} else if character != '\n' || !r.isAfterCR {
				chunk = append(chunk, character)
			}
			r.isAfterCR = character == '\r'
		}
	}
	if index := bytes.LastIndexByte(chunk, '\n'); index >= 0 {
		r.lineLength = len(chunk) - index
	} else if r.lineLength += len(chunk); r.lineLength > maxLineSize {
		return 0, fmt.Errorf("a line is longer than %d bytes", maxLineSize)
	}
	return len(chunk), err
}

// readLines returns a row for each line that is neither blank nor a # comment. splitLine may reuse its result.
func readLines(text io.Reader, splitLine func(line string) ([]string, error)) iter.Seq[row] {
	return func(yield func(row) bool) {
		scanner := bufio.NewScanner(text)
		scanner.Buffer(make([]byte, sampleSize), 2*maxLineSize)
		for lineNumber := 1; scanner.Scan() && scanner.Err() == nil; lineNumber++ {
			// Concatenated files have a byte order mark at the start of each.
			line := strings.TrimSpace(strings.TrimPrefix(scanner.Text(), "\ufeff"))
			if line == "" || line[0] == '#' {
				continue
			}
			if fields, err := splitLine(line); !yield(row{fields, lineNumber, err}) {
				return
			}
		}
		if err := scanner.Err(); err != nil {
			yield(row{err: err})
		}
	}
}
