// The calls from the library into Java. They end in the class allfold.Callbacks.
#ifndef ALLFOLD_BINDINGS_JAVA_RUNTIME_H_
#define ALLFOLD_BINDINGS_JAVA_RUNTIME_H_

#include <allfold.h>
#include <jni.h>

// Returns NULL, with an exception pending, if the heap is full.
jbyteArray allfold_java_bytes(JNIEnv* env, const char* text);

// `context` is a hook's number, not an address, so a late line finds nothing that can dangle.
void allfold_java_log(void* context, allfold_log_level level, const char* message);

// Whether the calling Java thread has been interrupted.
bool allfold_java_interrupted(void* context);

#endif  // ALLFOLD_BINDINGS_JAVA_RUNTIME_H_
