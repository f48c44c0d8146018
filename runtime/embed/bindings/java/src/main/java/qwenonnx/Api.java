package qwenonnx;

import com.sun.jna.Library;
import com.sun.jna.Native;
import com.sun.jna.Pointer;
import com.sun.jna.ptr.PointerByReference;
import java.util.Map;
import java.util.function.Function;

/** qwen_onnx.h. */
interface Api extends Library {
  Api C = Native.load(NativeFiles.locate(), Api.class, Map.of(OPTION_STRING_ENCODING, "UTF-8"));

  Pointer qwen_open(String path, String options, PointerByReference error);

  Pointer qwen_start(Pointer model, String request, PointerByReference error);

  String qwen_next(Pointer reply);

  void qwen_cancel(Pointer reply);

  void qwen_free_reply(Pointer reply);

  Pointer qwen_call(Pointer model, String name, String request, PointerByReference error);

  String qwen_error_kind(Pointer error);

  void qwen_free_string(Pointer text);

  void qwen_close(Pointer model);

  static String take(Pointer text) {
    String copy = text.getString(0, "UTF-8");
    C.qwen_free_string(text);
    return copy;
  }

  static Pointer checked(Function<PointerByReference, Pointer> function) {
    PointerByReference error = new PointerByReference();
    Pointer result = function.apply(error);
    if (result == null) {
      throw new QwenException(C.qwen_error_kind(error.getValue()), take(error.getValue()));
    }
    return result;
  }
}
