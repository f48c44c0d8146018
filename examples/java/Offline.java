// DJL and ONNX Runtime report their use by default. DJL first asks the cloud's metadata address.

import com.sun.jna.NativeLibrary;
import com.sun.jna.Platform;

final class Offline {
  private Offline() {}

  /** Must run before a class of either library is used. */
  static void ensure() {
    System.setProperty("OPT_OUT_TRACKING", "true");
    System.setProperty("ai.djl.offline", "true"); // and it downloads no native code
    if (!Platform.isWindows()) { // there, OrtEnvironment.setTelemetry is the switch
      // ONNX Runtime reads this as it starts, and Java cannot set a variable.
      NativeLibrary c = NativeLibrary.getInstance(Platform.C_LIBRARY_NAME);
      c.getFunction("setenv").invokeInt(new Object[] {"ORT_DISABLE_TELEMETRY", "1", 0});
    }
  }
}
