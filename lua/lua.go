// Package lua embeds Sluice's scripts, exactly as they stand in this directory.
//
// They are generated from the sources in src. Package sha describes their keys, arguments and replies.
package lua

import (
	"embed"
	"fmt"
)

//go:generate go run ../internal/luagen ..

//go:embed *.lua
var scripts embed.FS

// Library holds every script as one Redis function library, for FUNCTION LOAD.
//
//go:embed library/sluice.lua
var Library string

// Source returns the text of the script with this name, such as "token_bucket".
func Source(name string) (string, error) {
	text, err := scripts.ReadFile(name + ".lua")
	if err != nil {
		return "", fmt.Errorf("sluice: no script is named %q", name)
	}
	return string(text), nil
}
