package allfold

import (
	"slices"
	"sync"

	"allfold/internal/capi"
)

// family is the communicators that descend from one join. It keeps all their hooks until the last
// one is gone, because a child inherits its parent's logger, and a parent that is shutting its
// groups down keeps a closed group running inside the library.
type family struct {
	mutex   sync.Mutex
	users   int // Members, and joins under way.
	members []*Comm
	hooks   []capi.Hooks
}

func (f *family) retain() {
	f.mutex.Lock()
	defer f.mutex.Unlock()
	f.users++
}

func (f *family) release() {
	f.mutex.Lock()
	defer f.mutex.Unlock()
	if f.users--; f.users > 0 {
		return
	}
	for _, hooks := range f.hooks {
		hooks.Free()
	}
	f.hooks = nil
}

func (f *family) add(comm *Comm, hooks capi.Hooks) {
	f.mutex.Lock()
	defer f.mutex.Unlock()
	f.users++
	f.members = append(f.members, comm)
	f.hooks = append(f.hooks, hooks)
}

func (f *family) remove(comm *Comm) {
	f.mutex.Lock()
	f.members = slices.DeleteFunc(f.members, func(member *Comm) bool { return member == comm })
	f.mutex.Unlock()
	f.release()
}

// descendants returns the open communicators that were made from ancestor, at any depth.
func (f *family) descendants(ancestor *Comm) []*Comm {
	f.mutex.Lock()
	defer f.mutex.Unlock()
	return slices.DeleteFunc(slices.Clone(f.members), func(comm *Comm) bool {
		for comm = comm.parent; comm != nil && comm != ancestor; {
			comm = comm.parent
		}
		return comm == nil
	})
}
