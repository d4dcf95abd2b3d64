#include "bindings/java/runtime.h"

#include <string.h>

// Written once, as the library is loaded.
static JavaVM* machine;
static jclass callbacks;
static jmethodID log_method;
static jmethodID interrupted_method;

JNIEXPORT jint JNICALL JNI_OnLoad(JavaVM* vm, void* reserved) {
  (void)reserved;
  JNIEnv* env = NULL;
  if ((*vm)->GetEnv(vm, (void**)&env, JNI_VERSION_1_8) != JNI_OK) return JNI_ERR;
  machine = vm;
  jclass found = (*env)->FindClass(env, "allfold/Callbacks");
  if (found == NULL) return JNI_ERR;
  callbacks = (*env)->NewGlobalRef(env, found);
  if (callbacks == NULL) return JNI_ERR;
  log_method = (*env)->GetStaticMethodID(env, callbacks, "log", "(JI[B)V");
  if (log_method == NULL) return JNI_ERR;
  interrupted_method = (*env)->GetStaticMethodID(env, callbacks, "interrupted", "()Z");
  return interrupted_method == NULL ? JNI_ERR : JNI_VERSION_1_8;
}

jbyteArray allfold_java_bytes(JNIEnv* env, const char* text) {
  const jsize size = (jsize)strlen(text);
  jbyteArray bytes = (*env)->NewByteArray(env, size);
  if (bytes != NULL) (*env)->SetByteArrayRegion(env, bytes, 0, size, (const jbyte*)text);
  return bytes;
}

void allfold_java_log(void* context, allfold_log_level level, const char* message) {
  JNIEnv* env = NULL;
  const bool foreign = (*machine)->GetEnv(machine, (void**)&env, JNI_VERSION_1_8) != JNI_OK;
  if (foreign && (*machine)->AttachCurrentThreadAsDaemon(machine, (void**)&env, NULL) != JNI_OK) {
    return;
  }
  jbyteArray bytes = allfold_java_bytes(env, message);
  if (bytes != NULL) {
    (*env)->CallStaticVoidMethod(env, callbacks, log_method, (jlong)context, level, bytes);
  }
  (*env)->ExceptionClear(env);  // A lost line must not fail the call that wrote it.
  (*env)->DeleteLocalRef(env, bytes);
  if (foreign) (*machine)->DetachCurrentThread(machine);
}

bool allfold_java_interrupted(void* context) {
  (void)context;
  JNIEnv* env = NULL;
  if ((*machine)->GetEnv(machine, (void**)&env, JNI_VERSION_1_8) != JNI_OK) return false;
  const bool interrupted = (*env)->CallStaticBooleanMethod(env, callbacks, interrupted_method);
  (*env)->ExceptionClear(env);
  return interrupted;
}
