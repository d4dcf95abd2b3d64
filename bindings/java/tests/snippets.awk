# Turns the Java blocks of a page into one source file. The first block is the class Sum, with the
# imports. Each later one is run by Snippets.run, on a GPU alone if it uses a stream.
/^```java$/ {
  inside = 1
  blocks++
  next
}
/^```$/ { inside = 0 }
inside { text[blocks] = text[blocks] $0 "\n" }
END {
  print "import java.nio.*; import java.time.*; import java.util.*;"
  print text[1]
  print "public class Snippets {"
  print "  public static void main(String[] args) {"
  print "    try (Communicator comm = Communicator.fromEnv()) { run(comm); }"
  print "  }"
  print "  public static void run(Communicator comm) {"
  for (i = 2; i <= blocks; i++) {
    print "if (comm.device().isCuda() == " (text[i] ~ /CudaStream/ ? "true" : "false") ") {\n" text[i] "}"
  }
  print "  }\n}"
}
