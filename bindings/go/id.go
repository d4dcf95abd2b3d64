package allfold

import (
	"encoding/hex"
	"log/slog"

	"allfold/internal/capi"
)

// UniqueID lets ranks find and trust each other. It is a plain value, and holds a secret. As text
// it is its bytes in hexadecimal, which is also what ALLFOLD_ID takes.
type UniqueID [capi.ALLFOLD_UNIQUE_ID_SIZE]byte

// NewUniqueID makes an ID, which holds no resource: its maker need not be a rank.
//
// With an empty address it serves ranks on one machine, unless ALLFOLD_ADDRESS is set. Otherwise
// address is where rank 0 will listen: "host:port", or a host of this machine alone.
func NewUniqueID(address string) (UniqueID, error) {
	var id UniqueID
	err := checkText("the address", address)
	if err == nil {
		err = take(capi.Allfold_unique_id_generate(address, &id[0]))
	}
	return id, err
}

// String hides the secret. MarshalText gives the ID itself.
func (UniqueID) String() string { return "UniqueID(secret)" }

// LogValue implements [slog.LogValuer], and hides the secret.
func (id UniqueID) LogValue() slog.Value { return slog.StringValue(id.String()) }

// MarshalText implements [encoding.TextMarshaler].
func (id UniqueID) MarshalText() ([]byte, error) { return hex.AppendEncode(nil, id[:]), nil }

// UnmarshalText implements [encoding.TextUnmarshaler].
func (id *UniqueID) UnmarshalText(text []byte) error {
	bytes, err := hex.AppendDecode(nil, text)
	if err != nil || len(bytes) != len(id) {
		return invalid("a unique ID must be %d hexadecimal digits", 2*len(id))
	}
	*id = UniqueID(bytes)
	return nil
}
