// Java's side of ../allfold.i. Only primitives and their arrays cross JNI: a pointer is a long, an
// output is element 0 of a long[], and text is UTF-8 in a byte[], since JNI's own strings are not
// quite UTF-8. A returned error is thrown. None of the generated classes is public.
%{
#include "bindings/java/runtime.h"
%}

%pragma(java) moduleclassmodifiers="final class"
%pragma(java) jniclassclassmodifiers="final class"
%pragma(java) constantsmodifiers="interface"
%pragma(java) jniclasscode=%{
  static {
    NativeLibrary.load();
  }
%}

%include "enumsimple.swg"
%javaconst(1);

%define %java_type(TYPE, JNI, JAVA)
%typemap(jni) TYPE "JNI"
%typemap(jtype) TYPE "JAVA"
%typemap(jstype) TYPE "JAVA"
%typemap(javain) TYPE "$javainput"
%typemap(javaout) TYPE { return $jnicall; }
%enddef

// SWIG would make a BigInteger of each of these.
%apply long long { unsigned long long, size_t };

%define %as_long(TYPE)
%java_type(TYPE, jlong, long)
%typemap(in) TYPE "$1 = ($1_ltype)(uintptr_t)$input;"
%typemap(out) TYPE "$result = (jlong)(uintptr_t)$1;"
%enddef
%as_long(SWIGTYPE *)
%as_long(allfold_log_callback)
%as_long(allfold_interrupt_callback)

%typemap(jstype) allfold_error * "void"
%typemap(jstype) allfold_error *error, const allfold_error *error "long"
%typemap(javaout) allfold_error * { AllfoldException.check($jnicall); }

%define %output(TYPE)
%java_type(TYPE *, jlongArray, long[])
%typemap(in) TYPE * ($*1_ltype value = 0) "$1 = &value;"
%typemap(argout) TYPE * {
  const jlong bits = (jlong)*$1;
  (*jenv)->SetLongArrayRegion(jenv, $input, 0, 1, &bits);
}
%enddef
%define %handle_output(TYPE)
%output(TYPE *)
%enddef
%allfold_for_each_scalar_output(%output)
%allfold_for_each_handle(%handle_output)

%java_type(const char *, jbyteArray, byte[])
%typemap(jstype) const char * "String"
%typemap(javain) const char * "Text.encode($javainput)"
%typemap(javaout) const char * { return Text.decode($jnicall); }
%typemap(in) const char * {
  if ($input && !($1 = (char *)(*jenv)->GetByteArrayElements(jenv, $input, NULL))) return $null;
}
%typemap(freearg) const char * {
  if ($1) (*jenv)->ReleaseByteArrayElements(jenv, $input, (jbyte *)$1, JNI_ABORT);
}
%typemap(out) const char * "$result = allfold_java_bytes(jenv, $1);"

%java_type(const int32_t *ranks, jintArray, int[])
%typemap(in) const int32_t *ranks {
  if (!($1 = (*jenv)->GetIntArrayElements(jenv, $input, NULL))) return $null;
}
%typemap(argout) const int32_t *ranks ""
%typemap(freearg) const int32_t *ranks "(*jenv)->ReleaseIntArrayElements(jenv, $input, $1, JNI_ABORT);"

// Counts are a long[], and so are messages, of which each is three: little-endian, as laid out in C.
%define %long_array(PARAMETERS, SET_COUNT)
%typemap(jni) PARAMETERS "jlongArray"
%typemap(jtype) PARAMETERS "long[]"
%typemap(jstype) PARAMETERS "long[]"
%typemap(javain) PARAMETERS "$javainput"
%typemap(in) PARAMETERS {
  if (!($1 = ($1_ltype)(*jenv)->GetLongArrayElements(jenv, $input, NULL))) return $null;
  SET_COUNT
}
%typemap(argout) PARAMETERS ""
%typemap(freearg) PARAMETERS {
  (*jenv)->ReleaseLongArrayElements(jenv, $input, (jlong *)$1, JNI_ABORT);
}
%enddef
%long_array(const uint64_t *, )
%long_array((const allfold_message *sends, size_t send_count),
            $2 = (*jenv)->GetArrayLength(jenv, $input) / 3;)
%apply (const allfold_message *sends, size_t send_count) {
  (const allfold_message *receives, size_t receive_count)
};
%ignore allfold_message;
%long_array(const allfold_norm *, )
%ignore allfold_norm;

// Every DataType is one of the library's own, and a span has no shape.
%ignore allfold_dtype_opaque;
%ignore allfold_dtype_with_shape;

%ignore allfold_unique_id;
%java_type(allfold_unique_id *, jbyteArray, byte[])
%typemap(in) allfold_unique_id * (allfold_unique_id value) {
  (*jenv)->GetByteArrayRegion(jenv, $input, 0, sizeof value.bytes, (jbyte *)value.bytes);
  if ((*jenv)->ExceptionCheck(jenv)) return $null;
  $1 = &value;
}
%typemap(argout) allfold_unique_id * {
  (*jenv)->SetByteArrayRegion(jenv, $input, 0, sizeof $1->bytes, (const jbyte *)$1->bytes);
}
%typemap(argout) const allfold_unique_id * ""

// The back end, the algorithm and the address of the reason.
%ignore allfold_route;
%java_type(allfold_route *, jlongArray, long[])
%typemap(in) allfold_route * (allfold_route value = {0}) "$1 = &value;"
%typemap(argout) allfold_route * {
  const jlong fields[] = {$1->backend, $1->algorithm, (jlong)$1->reason};
  (*jenv)->SetLongArrayRegion(jenv, $input, 0, 3, fields);
}

%typemap(in, numinputs=0) JNIEnv * "$1 = jenv;"

%inline %{
static const char *text_at(const void *address) { return address; }

static void *address_of(JNIEnv *env, jobject direct_buffer) {
  return (*env)->GetDirectBufferAddress(env, direct_buffer);
}

static jobject bytes_at(JNIEnv *env, void *address, size_t size) {
  return (*env)->NewDirectByteBuffer(env, address, (jlong)size);
}

// The array is pinned for the copy alone, so a blocked call never holds up the garbage collector.
static void copy_array(JNIEnv *env, jobject array, size_t offset, size_t size, void *memory,
                       bool to_array) {
  char *elements = (*env)->GetPrimitiveArrayCritical(env, array, NULL);
  if (elements == NULL) return;
  memcpy(to_array ? elements + offset : memory, to_array ? memory : elements + offset, size);
  (*env)->ReleasePrimitiveArrayCritical(env, array, elements, to_array ? 0 : JNI_ABORT);
}

static allfold_log_callback log_callback(void) { return allfold_java_log; }

static allfold_interrupt_callback interrupt_callback(void) { return allfold_java_interrupted; }
%}
