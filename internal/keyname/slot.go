package keyname

import (
	"strconv"
	"strings"
)

// SlotCount is the number of slots in a cluster.
const SlotCount = 16384

// crcTable is for CRC-16/XMODEM, which Redis Cluster uses. go-redis keeps its own private.
var crcTable = func() (table [256]uint16) {
	for i := range table {
		crc := uint16(i) << 8
		for range 8 {
			crc = crc<<1 ^ crc>>15*0x1021
		}
		table[i] = crc
	}
	return table
}()

// GetHashTag returns the part of a key that decides where it lives.
func GetHashTag(key string) string {
	_, rest, _ := strings.Cut(key, "{")
	if tag, _, closed := strings.Cut(rest, "}"); closed && tag != "" {
		return tag
	}
	return key
}

// GetSlot returns a key's cluster slot.
func GetSlot(key string) int {
	var crc uint16
	for _, b := range []byte(GetHashTag(key)) {
		crc = crc<<8 ^ crcTable[byte(crc>>8)^b]
	}
	return int(crc % SlotCount)
}

// FindHashTag returns a short hash tag whose keys are in slot.
func FindHashTag(slot int) string {
	for number := int64(0); ; number++ {
		if hashTag := strconv.FormatInt(number, 36); GetSlot(hashTag) == slot {
			return hashTag
		}
	}
}
