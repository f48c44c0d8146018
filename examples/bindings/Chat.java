import java.nio.file.Path;
import java.util.List;
import java.util.Map;
import qwenonnx.Model;

class Chat {
  public static void main(String[] arguments) {
    var messages = List.of(Map.of("role", "user", "content", arguments[1]));
    try (var model = new Model(Path.of(arguments[0]));
        var reply = model.generate(Map.of("messages", messages, "max_new_tokens", 64))) {
      reply.forEach(event -> System.out.print(event.content()));
    }
  }
}
