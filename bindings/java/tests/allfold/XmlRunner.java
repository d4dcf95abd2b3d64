package allfold;

import java.nio.file.Files;
import java.nio.file.Path;
import org.junit.runner.Description;
import org.junit.runner.JUnitCore;
import org.junit.runner.notification.Failure;
import org.junit.runner.notification.RunListener;

/** Runs the named test classes and writes $XML_OUTPUT_FILE, which JUnit 4 itself cannot. */
final class XmlRunner extends RunListener {
  private final StringBuilder cases = new StringBuilder();

  public static void main(String[] names) throws Exception {
    Class<?>[] classes = new Class<?>[names.length];
    for (int i = 0; i < names.length; ++i) classes[i] = Class.forName("allfold." + names[i]);
    XmlRunner report = new XmlRunner();
    JUnitCore junit = new JUnitCore();
    junit.addListener(report);
    boolean passed = junit.run(classes).wasSuccessful();
    Files.writeString(Path.of(System.getenv("XML_OUTPUT_FILE")),
        "<testsuites><testsuite>" + report.cases + "</testsuite></testsuites>\n");
    System.exit(passed ? 0 : 1);
  }

  @Override
  public void testStarted(Description test) {
    System.out.println(test);
    cases.append(
        "<testcase classname='" + test.getClassName() + "' name='" + test.getMethodName() + "'>");
  }

  @Override
  public void testFailure(Failure failure) {
    System.out.println(failure.getTrace());
    cases.append(
        "<failure>" + failure.getTrace().replace("&", "&amp;").replace("<", "&lt;") + "</failure>");
  }

  @Override
  public void testFinished(Description test) {
    cases.append("</testcase>\n");
  }
}
