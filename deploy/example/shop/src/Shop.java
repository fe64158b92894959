package shop;

import jakarta.servlet.annotation.WebServlet;
import jakarta.servlet.http.*;
import java.io.IOException;

/** A shop that checks no login and no permission, and knows nothing of other servers. Any name logs in. */
@WebServlet(value = "/*", loadOnStartup = 1)
public class Shop extends HttpServlet {
    @Override
    protected void service(HttpServletRequest request, HttpServletResponse response) throws IOException {
        boolean post = request.getMethod().equals("POST");
        switch (String.valueOf(request.getPathInfo())) {
            case "/login.action" -> {
                HttpSession session = request.getSession();
                if (post) {
                    String user = request.getParameter("user");
                    request.changeSessionId();
                    session.setAttribute("permissions", user.equals("root") ? "admin" : "");
                    session.setAttribute("user", user);
                }
            }
            case "/logout.action" -> request.getSession().invalidate();
            case "/session" -> Mirror.load(request.getSession());
            case "/cart" -> request.getSession().setAttribute("cart", request.getParameter("item"));
            case "/order" -> Redis.call("RPUSH", "orders", request.getParameter("number"));
            default -> { }
        }
        HttpSession session = request.getSession(false);
        response.setContentType("text/plain; charset=utf-8");
        response.getWriter().printf("page=%s server=%s user=%s cart=%s%n", request.getPathInfo(), System.getProperty("shop.name"),
                session == null ? null : session.getAttribute("user"), session == null ? null : session.getAttribute("cart"));
    }
}
