package shop;

import java.io.*;
import java.net.Socket;
import java.nio.charset.StandardCharsets;
import java.util.*;

/** Just enough of a Redis client that the example needs no library. A real app would use Jedis or Lettuce. */
final class Redis {
    static Object call(String... words) {
        String address = System.getProperty("shop.redis");
        while (true) {
            String[] place = address.split(":");
            try (Socket socket = new Socket(place[0], Integer.parseInt(place[1]))) {
                StringBuilder command = new StringBuilder("*" + words.length + "\r\n");
                for (String word : words) {
                    command.append("$" + word.getBytes(StandardCharsets.UTF_8).length + "\r\n" + word + "\r\n");
                }
                socket.getOutputStream().write(command.toString().getBytes(StandardCharsets.UTF_8));
                Object reply = read(new BufferedReader(new InputStreamReader(socket.getInputStream(), StandardCharsets.UTF_8)));
                if (!(reply instanceof String line && line.startsWith("-MOVED"))) return reply;
                address = line.split(" ")[2];
            } catch (IOException error) {
                throw new UncheckedIOException(error);
            }
        }
    }

    /** The shop stores no value that has a line break. */
    private static Object read(BufferedReader in) throws IOException {
        String line = in.readLine();
        if (line.startsWith("$")) return line.equals("$-1") ? null : in.readLine();
        if (!line.startsWith("*")) return line;
        List<Object> items = new ArrayList<>();
        for (int left = Integer.parseInt(line.substring(1)); left > 0; left--) items.add(read(in));
        return items;
    }
}
